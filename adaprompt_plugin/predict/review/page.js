'use strict';
const $ = id => document.getElementById(id);
const data = JSON.parse($('data').textContent);
const pictures = [...document.getElementsByClassName('picture')];
const NONE = -1, CARD_WIDTH = 156, NARROW_CARD_WIDTH = 112, CAPTION = 40, GAP = 8;
const ANSWERS = 'adaprompt-review-2-answers', STEPS = 'adaprompt-review-2-steps';
const number = value => value.toLocaleString('en');
const everyImage = data.paths.map((_, image) => image);

// The user's labels, with the steps that made them.
//
// The browser keeps each answer under its picture's fingerprint, as [class, taught class, task],
// so any later page of that picture finds it. It holds until a run is taught that or something else.

const work = {labels: [...data.given], steps: [], downloaded: false};
const nameOf = label => data.classes[label] ?? null;
const numbers = new Map([[null, NONE], ...data.classes.map((name, label) => [name, label])]);
const keyOf = image => data.fingerprints[image].slice(0, 16);
const isOurs = ([, , task]) => task === data.task;
const fits = ([name]) => name !== null && numbers.has(name);
const copies = new Map(everyImage.map(image => [keyOf(image), []]));
for (const image of everyImage) copies.get(keyOf(image)).push(image);
let remembers = true;

function stored(key) {
  try {
    return JSON.parse(localStorage.getItem(key)) ?? {};
  } catch {
    remembers = false;
    return {};
  }
}

function recall() {
  const answers = stored(ANSWERS), last = stored(STEPS);
  work.labels = data.given.map((given, image) => {
    const own = answers[keyOf(image)] ?? [];
    const [name, taught] = own.find(isOurs) ?? own.findLast(fits) ?? [];
    const holds = name !== undefined && (given === NONE || taught === nameOf(given));
    return holds ? numbers.get(name) : given;
  });
  work.steps = last.key === data.key ? last.steps : [];
}

function store(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    remembers = false;
  }
}

// Otherwise an answer would return after the user has taken its row out of the table.
function forgetTaughtAnswers() {
  const answers = stored(ANSWERS);
  for (const image of everyImage.filter(i => data.given[i] !== NONE && keyOf(i) in answers)) {
    const rest = answers[keyOf(image)]?.filter(([name]) => name !== nameOf(data.given[image]));
    answers[keyOf(image)] = rest?.length ? rest : undefined;
  }
  store(ANSWERS, answers);
}

function keep(images) {
  const answers = stored(ANSWERS);
  for (const image of images) {
    const others = (answers[keyOf(image)] ?? []).filter(answer => !isOurs(answer));
    answers[keyOf(image)] = [...others, [nameOf(work.labels[image]), nameOf(data.given[image]), data.task]];
  }
  store(ANSWERS, answers);
  store(STEPS, {key: data.key, steps: work.steps.slice(-5)});
  work.downloaded = false;
  showAll();
}

function decide(labelOf) {
  const chosen = selected.size ? [...selected] : view.images.slice(cursor, cursor + 1);
  if (!chosen.length) return;
  // A label belongs to a picture, so its copies get it too.
  const labels = new Map(chosen.map(image => [keyOf(image), labelOf(image)]));
  const images = [...labels.keys()].flatMap(key => copies.get(key));
  work.steps.push(images.map(image => [image, work.labels[image]]));
  for (const image of images) work.labels[image] = labels.get(keyOf(image));
  if (!selected.size) moveTo(cursor + 1);
  selected.clear();
  keep(images);
}

function undo() {
  const step = work.steps.pop();
  if (!step) return;
  for (const [image, label] of step) work.labels[image] = label;
  if (view.images.includes(step[0][0])) moveTo(view.images.indexOf(step[0][0]));
  keep(step.map(([image]) => image));
}

function save() {
  // With the apostrophe, a spreadsheet does not run the cell as a formula.
  const cell = text => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const line = (path, name, order, fingerprint) => `${cell(path)},${cell(name)},${order ?? ''},${fingerprint}\r\n`;
  const orders = new Map(data.sample.map((image, place) => [image, place + 1]));
  const lines = [
    'path,label,sample_order,sha256\r\n',
    ...data.carried.map(cells => line(...cells)),
    ...everyImage.filter(isDecided).map(i => line(data.paths[i], data.classes[work.labels[i]], orders.get(i), data.fingerprints[i])),
  ];
  const href = URL.createObjectURL(new Blob(lines, {type: 'text/csv'}));
  element('a', {href, download: 'labels.csv'}).click();
  work.downloaded = true;  // A page cannot tell whether the browser has saved the file.
  showAll();
}

const isDecided = image => work.labels[image] !== NONE;
const isUnsaved = image => work.labels[image] !== data.given[image];
const shownLabel = image => (isDecided(image) ? work.labels[image] : data.labels[image]);

// The groups. An image stays in its place when it is relabelled, so that nothing jumps.

const doubtfulFirst = [...everyImage].sort((a, b) => data.percents[a] - data.percents[b]);
const byClass = data.classes.map(name => ({name, images: [], advice: `Predicted as “${name}”, the most doubtful first.`}));
for (const image of doubtfulFirst) byClass[data.labels[image]].images.push(image);
const groups = [
  {
    name: 'Suggested',
    images: data.suggested,
    advice: 'A label for each of these teaches the most. Confirm or correct them, save, and run again with --teach labels.csv.',
  },
  {
    name: 'Random sample',
    images: data.sample,
    advice: 'Confirm or correct these in order, 10 or more, and the next run tells its accuracy. They are never taught.',
  },
  {
    name: 'Changed by adapting',
    images: doubtfulFirst.filter(i => data.labels[i] !== data.zeroShot[i] && data.given[i] === NONE),
    advice: 'Plain CLIP gave these another label.',
  },
  {name: 'Rejected', images: data.rejected, advice: 'These seem to belong to no class. Label only those that do.'},
].filter(group => group.images.length);
const views = [...groups, ...byClass.filter(group => group.images.length)];
const selected = new Set();
let view = views[0], cursor = 0;

// Drawing. Only the cards in sight exist, so that the size of the folder does not matter.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function layout() {
  const room = $('cards').clientWidth;
  const columns = Math.max(1, Math.floor(room / (room < 600 ? NARROW_CARD_WIDTH : CARD_WIDTH)));
  return {columns, width: room / columns, height: room / columns + CAPTION};
}

const cards = new Map();  // By place in the view.

function showCards() {
  const {columns, width, height} = layout(), {scrollTop, clientHeight} = $('grid');
  $('cards').style.height = `${Math.ceil(view.images.length / columns) * height}px`;
  const first = columns * Math.max(0, Math.floor(scrollTop / height) - 1);
  const end = Math.min(view.images.length, columns * (Math.ceil((scrollTop + clientHeight) / height) + 1));
  for (const [place, card] of cards) {
    if (place >= first && place < end) continue;
    card.remove();
    cards.delete(place);
  }
  for (let place = first; place < end; place++) {
    if (!cards.has(place)) cards.set(place, $('cards').appendChild(newCard(place)));
    Object.assign(cards.get(place).style, {
      left: `${(place % columns) * width + GAP / 2}px`,
      top: `${Math.floor(place / columns) * height + GAP / 2}px`,
      width: `${width - GAP}px`,
      height: `${height - GAP}px`,
    });
    caption(cards.get(place), place);
  }
}

function newCard(place) {
  const image = view.images[place], path = data.paths[image];
  const src = `data:image/webp;base64,${pictures[image].textContent.split(' ')[2]}`;
  const picture = element('img', {src, alt: path, draggable: false});
  const onclick = event => select(place, event.shiftKey);
  return element('div', {image, onclick, title: path, role: 'option'}, picture, element('b'), element('small'));
}

function caption(card, place) {
  const image = card.image, predicted = data.labels[image], before = data.zeroShot[image];
  const state = !isDecided(image) ? '' : work.labels[image] === predicted ? 'confirmed' : 'corrected';
  card.className = `card ${state} ${place === cursor && !selected.size ? 'cursor' : ''}`;
  card.ariaSelected = selected.has(image);
  card.children[1].textContent = {confirmed: '✓ ', corrected: '✎ ', '': ''}[state] + data.classes[shownLabel(image)];
  card.children[2].textContent =
    state === 'corrected' ? `predicted ${data.classes[predicted]}`
    : `${Math.round(data.percents[image])}%${before === predicted ? '' : ` · was ${data.classes[before]}`}`;
}

function showAll() {
  const decided = everyImage.filter(isDecided).length;
  const warning =
    !everyImage.some(isUnsaved) ? ''
    : work.downloaded ? '. Check that labels.csv is among your downloads'
    : remembers ? ', not yet saved' : '. Save before you leave: this browser keeps nothing';
  $('status').textContent = `${number(decided)} of ${number(everyImage.length)} labelled${warning}`;
  for (const each of views) {
    const done = each.images.filter(isDecided).length;
    each.button.lastChild.textContent = (done ? `${number(done)} / ` : '') + number(each.images.length);
    each.button.ariaCurrent = each === view ? 'true' : null;
  }
  $('advice').textContent = view.advice;
  $('confirm').textContent = selected.size ? `Confirm ${number(selected.size)}` : 'Confirm';
  $('all').textContent = selected.size ? 'Select none' : 'Select all';
  $('undo').disabled = !work.steps.length;
  $('save').disabled = !decided;
  showCards();
}

// Mouse and keyboard.

function moveTo(place) {
  cursor = Math.max(0, Math.min(view.images.length - 1, place));
  const {columns, height} = layout(), grid = $('grid'), top = Math.floor(cursor / columns) * height;
  grid.scrollTop = Math.min(top, Math.max(grid.scrollTop, top + height - grid.clientHeight));
}

function select(place, range) {
  const ends = [Math.min(place, cursor), Math.max(place, cursor) + 1];
  if (range) view.images.slice(Math.max(0, ends[0]), ends[1]).forEach(image => selected.add(image));
  else if (!selected.delete(view.images[place])) selected.add(view.images[place]);
  moveTo(place);
  showAll();
}

function selectAll(wanted) {
  selected.clear();
  if (wanted) view.images.forEach(image => selected.add(image));
  showAll();
}

function openView(next) {
  if (!next) return;
  view = next;
  cards.clear();
  $('cards').replaceChildren();
  history.replaceState(views.indexOf(view), '');
  view.button.scrollIntoView({block: 'nearest', inline: 'nearest'});
  cursor = $('grid').scrollTop = 0;
  selectAll(false);
}

function go(distance, range) {
  if (range) return select(cursor + distance, true);
  moveTo(cursor + distance);
  showAll();
}

const KEYS = {
  arrowleft: shift => go(-1, shift),
  arrowright: shift => go(1, shift),
  arrowup: shift => go(-layout().columns, shift),
  arrowdown: shift => go(layout().columns, shift),
  ' ': () => select(cursor, false),
  enter: () => decide(shownLabel),
  delete: () => decide(() => NONE),
  backspace: () => decide(() => NONE),
  escape: () => selectAll(false),
  a: () => selectAll(true),
  l: () => $('relabel').showPicker(),
  n: () => openView(views[views.indexOf(view) + 1]),
  p: () => openView(views[views.indexOf(view) - 1]),
  s: save,
  z: undo,
};
data.classes.slice(0, 9).forEach((_, label) => (KEYS[label + 1] = () => decide(() => label)));

document.onkeydown = event => {
  const key = event.key.toLowerCase(), onButton = event.target.tagName === 'BUTTON';
  const forBrowser = event.altKey || ((event.ctrlKey || event.metaKey) && !'asz'.includes(key));
  const forControl = event.target === $('relabel') || (onButton && ['enter', ' '].includes(key));
  if (!Object.hasOwn(KEYS, key) || forBrowser || forControl) return;
  event.preventDefault();
  KEYS[key](event.shiftKey);
};
document.onclick = event => event.target.closest('button') && $('grid').focus();
$('confirm').onclick = KEYS.enter;
$('clear').onclick = KEYS.delete;
$('all').onclick = () => selectAll(!selected.size);
$('undo').onclick = undo;
$('save').onclick = save;
$('relabel').append(new Option('Relabel…', NONE));
data.classes.forEach((name, label) => $('relabel').append(new Option(label < 9 ? `${name}  (${label + 1})` : name, label)));
$('relabel').onchange = ({target}) => {
  decide(() => Number(target.value));
  target.value = NONE;
  $('grid').focus();
};
for (const each of views) {
  const className = each === views[groups.length] ? 'first-class' : '';
  const parts = [element('span', {}, each.name), element('small')];
  each.button = element('button', {className, title: each.name, onclick: () => openView(each)}, ...parts);
  $('views').append(each.button);
}
$('grid').onscroll = onresize = showCards;
// A private window forgets its storage, and a download may fail. The page can notice neither.
onbeforeunload = event => {
  if (everyImage.some(isUnsaved)) event.preventDefault();
};
// Another tab of this page has changed the work.
onstorage = ({key}) => {
  if (!remembers || ![ANSWERS, STEPS].includes(key)) return;
  recall();
  showAll();
};
forgetTaughtAnswers();
recall();
openView(views[history.state] ?? views[0]);
$('grid').focus();
