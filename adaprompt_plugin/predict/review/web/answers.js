// Giving answers, and taking them back. A change is [image, the answer before, the answer after].

const MOST_STEPS = 200;
const steps = tab.get('steps') ?? {done: [], undone: []};

const pictureOf = place => cards.get(view.items[place])?.dataset.picture;

// The places that an answer would go to. An image that is still loading has not been seen.
function chosen() {
  const places =
    view.selected.size && !$('viewer').open ? [...view.selected] : framed() ? [view.cursor] : [];
  return places.filter(place => !hasLeft(place) && pictureOf(place) !== 'loading');
}

const confirmable = places => places.filter(place => pictureOf(place) === 'shown');
const isRest = place => isOpen(place) && !view.selected.has(place);
// In a search for one class, to confirm is to give that class, and most images are not of it.
const theRest = () => (view.group.sought ? [] : confirmable(inSight().filter(isRest)));
const asShown = item => view.group.sought ?? folder.answers[item.image] ?? item.guess;

const answer = label => decide(chosen(), () => label);
const confirmChosen = () => decide(confirmable(chosen()), asShown);
const confirmTheRest = () => $('viewer').open || decide(theRest(), asShown);

function clearAnswers() {
  const places = chosen().filter(place => !isOpen(place));
  if (places.length < 2 || confirm(`Clear ${places.length} answers?`)) decide(places, () => null);
}

function decide(places, answerFor) {
  if (!places.length || menuIsOpen() || !source.isReady()) return;
  const revisits = !view.single && !inSight().some(isOpen);
  const items = places.map(place => view.items[place]);
  // An answer belongs to a picture, so its copies get it too.
  const wanted = new Map(
    items.flatMap(item => copiesOf(item.image).map(copy => [copy, answerFor(item)])),
  );
  const changes = apply([...wanted].map(([image, after]) => [image, folder.answers[image], after]));
  if (changes.length) {
    steps.done = [
      ...steps.done.slice(1 - MOST_STEPS),
      {group: view.group.id, item: items[0], changes},
    ];
    steps.undone = [];
    tab.set('steps', steps);
  }
  places.forEach(place => view.selected.delete(place));
  // Someone who corrects a finished sheet may have more to correct there.
  if (revisits) frame(null);
  else advance(Math.min(...(view.selected.size ? view.selected : places)));
  showAll();
}

// It leaves alone an image that has had another answer since, as from another tab.
function apply(wanted) {
  const changes = wanted.filter(
    ([image, before, after]) => folder.answers[image] === before && before !== after,
  );
  for (const [image, , after] of changes) folder.answers[image] = after;
  if (changes.length) source.keep(changes);
  return changes;
}

const undo = () =>
  retrace('done', 'undone', 'Undid', ([image, before, after]) => [image, after, before]);
const redo = () => retrace('undone', 'done', 'Redid', change => change);

// Go to where the step was taken, so that the user sees what changes.
function retrace(from, to, verb, directed) {
  if (!steps[from].length || !source.isReady()) return;
  const step = steps[from].pop();
  const changes = apply(step.changes.map(directed));
  if (changes.length) steps[to].push(step);
  tab.set('steps', steps);
  if (view.group.id !== step.group) openGroup(step.group);
  if (placeOf(step.item.image) < 0) {
    view.items.splice(view.cursor ?? view.items.length, 0, step.item);
  }
  view.selected.clear();
  advance(placeOf(step.item.image));
  notify(
    changes.length
      ? `${verb} ${inWords(step.changes, changes.length)}.`
      : 'That answer has changed since.',
  );
  showAll();
}

function inWords(changes, count) {
  const [label, ...others] = new Set(changes.map(([, , after]) => after));
  if (label === null) return `the clearing of ${counted(count, 'answer')}`;
  return counted(count, 'answer') + (others.length ? '' : `: ${spoken(label)}`);
}
