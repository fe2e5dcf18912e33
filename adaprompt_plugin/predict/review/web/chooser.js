// Finding a class by its name, or adding one. Nothing is answered before Enter or a click.

const MOST_MATCHES = 200;
const chooser = {options: [], active: -1};
const folded = name =>
  name
    .normalize('NFKC')
    .toLowerCase()
    .replace(/[\s_-]+/g, ' ')
    .replace(/[ .]+$/, '')
    .trim();

function openChooser() {
  if (!chosen().length) return;
  $('name').value = '';
  findMatches();
  $('chooser').showModal();
}

function findMatches() {
  const typed = $('name').value.trim();
  const key = folded(typed);
  const rank = name => (folded(name) === key ? 0 : folded(name).startsWith(key) ? 1 : 2);
  const names = folder.classes
    .filter(name => folded(name).includes(key))
    .sort((a, b) => rank(a) - rank(b));
  chooser.options = names.slice(0, MOST_MATCHES).map(name => ({name, text: name}));
  if (key && !names.some(name => rank(name) === 0)) {
    chooser.options.push({name: typed, text: `Add the class “${typed}”`});
  }
  write($('refusal'), '');
  fill(
    $('matches'),
    chooser.options.map(({name, text}, place) =>
      element('div', {id: `match-${place}`, role: 'option', onclick: () => pick(name)}, text),
    ),
  );
  highlight(key ? 0 : -1);
}

function highlight(place) {
  chooser.active = place;
  [...$('matches').children].forEach((option, each) => (option.ariaSelected = each === place));
  $('name').setAttribute('aria-activedescendant', place < 0 ? '' : `match-${place}`);
  $(`match-${place}`)?.scrollIntoView({block: 'nearest'});
}

async function pick(name) {
  const item = framed();
  try {
    if (!folder.classes.includes(name)) name = await source.checkClass(name);
  } catch (error) {
    return write($('refusal'), error.message);
  }
  if (!$('chooser').open) return; // The user has closed it while the name was checked.
  $('chooser').close();
  if (framed() === item) answer(name);
}

$('other').onclick = openChooser;
$('name').oninput = findMatches;
$('name').onkeydown = event => {
  const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
  if (event.isComposing || (!step && event.key !== 'Enter')) return;
  event.preventDefault();
  event.stopPropagation();
  if (step) highlight(clamp(chooser.active + step, 0, chooser.options.length - 1));
  else if (!event.repeat && chooser.options[chooser.active]) {
    pick(chooser.options[chooser.active].name);
  }
};
