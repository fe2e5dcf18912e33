// The list of groups: those of the source, and then one for each label.

const groupButtons = new Map();

function labelGroups() {
  updateClasses();
  const counts = new Map([...folder.classes, NONE, CANNOT_TELL].map(label => [label, [0, 0]]));
  for (const image of everyImage) {
    const count = counts.get(labelOf(image));
    count[0] += isAnswered(image);
    count[1] += 1;
  }
  const listed = ([label, [, all]]) =>
    all || label === view.group?.label || ![NONE, CANNOT_TELL].includes(label);
  return [...counts].filter(listed).map(([label, [done, all]]) => ({
    id: `label ${label}`,
    label,
    name: spoken(label),
    tally: tally(done, all),
    advice: [NONE, CANNOT_TELL].includes(label)
      ? 'Select an image to give it another answer.'
      : 'The most doubtful come first. Select and correct the wrong ones, then confirm the rest.',
    items() {
      const images = doubtfulFirst(everyImage.filter(image => labelOf(image) === label));
      return [...images.filter(image => !isAnswered(image)), ...images.filter(isAnswered)].map(
        itemOf,
      );
    },
  }));
}

const tally = (done, all) => (done ? `${number(done)} / ` : '') + number(all);
const allGroups = () => [...source.groups(), ...labelGroups()];

function showGroups() {
  const groups = allGroups();
  const current = groups.find(group => group.id === view.group.id) ?? view.group;
  fill($('groups'), groups.map(groupButton));
  write($('title'), current.name);
  write($('menu'), current.name);
  write($('advice'), current.advice);
}

function groupButton(group) {
  if (!groupButtons.has(group.id)) {
    const properties = {
      className: 'label' in group ? 'label' : '',
      onclick: () => openGroup(group.id),
    };
    groupButtons.set(
      group.id,
      element('button', properties, element('span', {}, group.name), element('small')),
    );
  }
  const button = groupButtons.get(group.id);
  write(button.lastChild, group.tally);
  button.ariaCurrent = group.id === view.group.id ? 'true' : null;
  return button;
}

// It opens at `image` if that still needs an answer, and otherwise at the first one that does.
function openGroup(id, image) {
  const groups = allGroups();
  const group = groups.find(each => each.id === id) ?? groups[0];
  Object.assign(view, {group, items: group.items(), single: group.single ?? false, start: 0});
  view.selected.clear();
  advance(Math.max(0, placeOf(image)));
  $('menu').ariaExpanded = false;
  showAll();
  groupButtons.get(group.id).scrollIntoView({block: 'nearest'});
}

function stepGroup(step) {
  const groups = allGroups();
  const next = groups[groups.findIndex(group => group.id === view.group.id) + step];
  if (next) openGroup(next.id);
}

// In a small window, the list covers the images while it is open.
const menuIsOpen = () => $('menu').ariaExpanded === 'true' && $('menu').offsetParent !== null;
$('menu').onclick = () => ($('menu').ariaExpanded = !menuIsOpen());
