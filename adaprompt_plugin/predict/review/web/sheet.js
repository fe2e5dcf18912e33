// Drawing the sheet in sight. Only its cards exist, so the size of the folder does not matter.

const CARD = 140;
const NARROW_CARD = 108;
const LINE = 18;
const LETTER = 7.5;
let cards = new Map(); // By item.
let drawn = {columns: 1, rows: 1};

// While images are selected, a resized sheet keeps them all, or a part of the selection would be lost.
function layout() {
  if (view.single) return {columns: 1, rows: 1};
  const fitting = fittingLayout();
  if (!view.selected.size) return fitting;
  const size = drawn.columns * drawn.rows;
  const ideal = Math.sqrt((size * fitting.columns) / fitting.rows);
  const [columns] = range(1, size + 1)
    .filter(count => size % count === 0)
    .sort((one, other) => Math.abs(Math.log(one / ideal)) - Math.abs(Math.log(other / ideal)));
  return {columns, rows: size / columns};
}

function fittingLayout() {
  const {clientWidth, clientHeight} = $('stage');
  // Long names get wider and taller cards, since names that are cut may look alike.
  const text =
    LETTER * (view.group.label?.length ?? Math.max(...folder.classes.map(name => name.length)));
  const least = Math.max(clientWidth < 600 ? NARROW_CARD : CARD, Math.min(280, text / 3));
  const columns = Math.max(1, Math.floor(clientWidth / least));
  const width = clientWidth / columns;
  const height = width + LINE * Math.ceil(text / (width - 50));
  return {columns, rows: Math.max(1, Math.floor(clientHeight / height + 0.45))};
}

function showSheet() {
  drawn = layout();
  const {columns, rows} = drawn;
  const places = inSight();
  const sheet = $('sheet');
  const kept = place =>
    cards.get(view.items[place])?.single === view.single && cards.get(view.items[place]);
  cards = new Map(
    places.map(place => [view.items[place], kept(place) || newCard(view.items[place])]),
  );
  sheet.className = view.single ? 'single' : '';
  sheet.style.gridTemplate = `repeat(${rows}, minmax(0, 1fr)) / repeat(${columns}, minmax(0, 1fr))`;
  fill(sheet, [...cards.values()]);
  places.forEach(caption);
  sheet.setAttribute('aria-activedescendant', cards.get(framed())?.id ?? '');
  $('ending').hidden = places.length > 0;
  const ending = view.items.length
    ? 'Every image of this group has an answer.'
    : 'This group has no images.';
  write($('ending').firstChild, places.length ? '' : (source.ending() ?? ending));
  showTools(places);
  const next = view.start + columns * rows;
  source.prefetch(view.items.slice(next, next + Math.max(3, columns * rows)), view.single);
}

function newCard(item) {
  const {image} = item;
  const src = source.picture(image, view.single ? 'large' : 'small');
  const card = element('div', {
    id: `image-${image}`,
    role: 'option',
    title: data.paths[image],
    single: view.single,
  });
  const settle = state => () => {
    card.dataset.picture = state;
    showChoices();
  };
  const enlargeThis = event => {
    event.stopPropagation();
    frame(view.items.indexOf(item));
    enlarge();
  };
  const picture = element('img', {
    src,
    alt: '',
    draggable: false,
    onload: settle('shown'),
    onerror: settle('broken'),
  });
  card.dataset.picture = src.startsWith('data:') || picture.naturalWidth ? 'shown' : 'loading';
  card.append(
    picture,
    element('p', {}, element('b'), element('small')),
    element('span', {className: 'zoom', title: 'Enlarge', ariaHidden: true, onclick: enlargeThis}),
  );
  card.onclick = event => {
    if (view.single) return enlargeThis(event);
    (event.shiftKey ? extendTo : toggle)(view.items.indexOf(item));
  };
  return card;
}

function describe({image, guess, percent}) {
  const answer = folder.answers[image];
  if (answer === null) return {state: 'open', name: spoken(guess), note: `${Math.round(percent)}%`};
  if (answer === guess) return {state: 'confirmed', name: `✓ ${spoken(answer)}`, note: ''};
  return {state: 'corrected', name: `✎ ${spoken(answer)}`, note: ''};
}

function caption(place) {
  const item = view.items[place];
  const card = cards.get(item);
  const [name, note] = card.querySelector('p').children;
  const text = hasLeft(place)
    ? {state: 'left', name: `Moved to ${spoken(labelOf(item.image))}`, note: ''}
    : describe(item);
  card.className = `card ${text.state} ${place === view.cursor ? 'cursor' : ''}`;
  card.ariaSelected = view.selected.has(place);
  card.ariaLabel = `${text.name} ${text.note}, ${text.state === 'open' ? 'no answer' : 'answered'}, ${card.title}`;
  write(name, text.name);
  write(
    note,
    view.single
      ? [text.note, source.remark(item), card.title].filter(Boolean).join(' · ')
      : text.note,
  );
}

function showTools(places) {
  const [first, last] = [places[0] + 1, places.at(-1) + 1].map(number);
  const where = `${first === last ? first : `${first}–${last}`} of ${number(view.items.length)}`;
  write($('place'), places.length && !view.group.inOrder ? where : '');
  write($('mode'), view.single ? 'Grid' : 'One by one');
  $('mode').hidden = Boolean(view.group.inOrder);
  $('back').disabled = !view.items.length || places[0] === 0;
  $('on').disabled = !places.length || places.at(-1) >= lastPlace();
  $('enlarge').disabled = !framed();
}

$('back').onclick = () => turn(-1);
$('on').onclick = () => turn(1);
$('mode').onclick = switchMode;
