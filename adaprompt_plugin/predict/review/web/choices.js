// The buttons that answer.

const DIGITS = '1234567890';
const choiceButtons = range(0, DIGITS.length).map(slot =>
  element(
    'button',
    {onclick: once(() => choose(slot))},
    element('span'),
    element('kbd', {}, DIGITS[slot]),
  ),
);

// While there is a digit for each class, a class keeps its digit. Beyond that, the likeliest get
// them.
function choices() {
  if (folder.classes.length <= DIGITS.length) return folder.classes;
  const likely = (view.single && framed()?.likely) || [view.group.label ?? view.group.sought];
  return [...new Set([...likely, ...folder.classes])]
    .filter(name => folder.classes.includes(name))
    .slice(0, DIGITS.length);
}

function choose(slot) {
  if (slot < choices().length) answer(choices()[slot]);
}

function showChoices() {
  const places = chosen();
  const rest = theRest().length;
  const names = choices();
  fill($('choices'), choiceButtons.slice(0, names.length));
  names.forEach((name, slot) => {
    write(choiceButtons[slot].firstChild, name);
    choiceButtons[slot].className = view.single && name === framed()?.guess ? 'guess' : '';
  });
  // A button that is disabled while each picture loads would flicker.
  const idle = !view.selected.size && (!framed() || hasLeft(view.cursor));
  for (const button of [...choiceButtons, $('confirm'), $('other'), $('none'), $('unsure')]) {
    button.disabled = idle;
  }
  const count = view.selected.size || 'one';
  const alone = view.single || Boolean(view.group.sought);
  write(
    $('confirm').firstChild,
    view.group.sought ? `Add ${count} to the class` : view.single ? 'Confirm' : `Confirm ${count}`,
  );
  write(
    $('rest').firstChild,
    !rest ? 'Confirm all' : `Confirm ${view.selected.size ? 'other' : 'all'} ${rest}`,
  );
  $('confirm').className = alone ? 'main' : '';
  Object.assign($('rest'), {hidden: alone, disabled: !rest});
  $('clear').disabled = places.every(isOpen);
  $('undo').disabled = !steps.done.length;
  $('redo').disabled = !steps.undone.length;
}

$('confirm').onclick = once(confirmChosen);
$('rest').onclick = once(confirmTheRest);
$('none').onclick = once(() => answer(NONE));
$('unsure').onclick = once(() => answer(CANNOT_TELL));
$('clear').onclick = clearAnswers;
$('undo').onclick = undo;
$('redo').onclick = redo;
