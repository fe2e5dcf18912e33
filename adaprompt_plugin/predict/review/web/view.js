// Where the user is: the open group, the sheet of it that is in sight, the frame and the selection.
//
// A sheet fits the window and never scrolls. The frame and the selection stay on it, so that no
// answer can reach an image that is out of sight. A place is a position in `view.items`.

const view = {
  group: null,
  items: [],
  single: false,
  start: 0,
  cursor: null,
  selected: new Set(),
  range: null,
};

const sheetSize = () => layout().columns * layout().rows;
const placeOf = image => view.items.findIndex(item => item.image === image);
const isOpen = place => !isAnswered(view.items[place].image);
const framed = () => view.items[view.cursor];

function inSight() {
  if (view.single) return framed() ? [view.cursor] : [];
  return range(view.start, Math.min(view.items.length, view.start + sheetSize()));
}

// An image that now has another label leaves a gap in its old grid, so that the others do not jump.
function hasLeft(place) {
  const answer = folder.answers[view.items[place].image];
  return 'label' in view.group && answer !== null && answer !== view.group.label;
}

// With null, no image is framed and a key answers nothing.
function frame(place) {
  view.cursor = place;
  view.range = null;
  const anchor = clamp(place ?? view.start, 0, view.items.length - 1);
  view.start = anchor - (anchor % sheetSize());
  const shown = inSight();
  view.selected = new Set([...view.selected].filter(each => shown.includes(each)));
}

// Frame the next image without an answer. The sheet of `place` is finished before the page turns.
function advance(place) {
  const size = sheetSize();
  const start = place - (place % size);
  const all = view.items.length;
  const end = Math.min(all, start + size);
  const open = (from, to) => range(from, to).find(isOpen);
  view.start = start;
  frame(open(place, end) ?? open(start, end) ?? open(end, all) ?? open(0, start) ?? null);
}

// A group with `inOrder` lets the user look back, but not skip an image.
function lastPlace() {
  const open = view.group.inOrder ? view.items.findIndex(item => !isAnswered(item.image)) : -1;
  return open < 0 ? view.items.length - 1 : open;
}

function move(distance) {
  if (!view.items.length) return;
  const unframed = view.single ? view.items.length - 1 : view.start;
  frame(view.cursor === null ? unframed : clamp(view.cursor + distance, 0, lastPlace()));
  showAll();
}

function turn(pages) {
  if (view.single) return move(pages);
  const start = view.start + pages * sheetSize();
  if (start < 0 || start >= view.items.length) return;
  view.start = start;
  frame(inSight().find(isOpen) ?? null);
  showAll();
}

function toggle(place) {
  if (view.single || place === null || hasLeft(place)) return;
  if (!view.selected.delete(place)) view.selected.add(place);
  frame(place);
  showAll();
}

// A range runs from where it began to `place`, so it shrinks when the user goes back.
function extendTo(place) {
  if (view.single || !view.items.length) return;
  const shown = inSight();
  const end = clamp(place, shown[0], shown.at(-1));
  view.range ??= {from: view.cursor ?? end, before: [...view.selected]};
  const places = range(Math.min(view.range.from, end), Math.max(view.range.from, end) + 1);
  view.selected = new Set([...view.range.before, ...places.filter(each => !hasLeft(each))]);
  view.cursor = end;
  showAll();
}

function selectAll(wanted) {
  view.selected = new Set(wanted && !view.single ? inSight().filter(place => !hasLeft(place)) : []);
  frame(view.cursor);
  showAll();
}

function switchMode() {
  if (view.group.inOrder) return;
  view.single = !view.single;
  view.selected.clear();
  frame(view.cursor);
  showAll();
}
