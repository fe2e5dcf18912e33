// The table, the sorted folders and the classifier. The server writes them into the project's
// folder.

const outputButtons = [...document.querySelectorAll('[data-output]')];

function openResults() {
  write($('verdict'), verdict());
  for (const button of outputButtons.filter(each => !each.disabled)) {
    write(button.parentNode.lastElementChild, '');
  }
  $('results').showModal();
}

async function writeOutput(button) {
  const {output} = button.dataset;
  const outcome = button.parentNode.lastElementChild;
  const say = (className, ...parts) =>
    Object.assign(outcome, {className}).replaceChildren(...parts);
  if (outbox.length) return say('bad', 'Some answers are not saved yet. Try again when they are.');
  outputButtons.forEach(each => (each.disabled = true));
  say('', 'Writing…');
  try {
    const {path, file, remark} = await ask(`outputs/${output}`);
    const download = file
      ? [' ', element('a', {href: address(`outputs/${output}`), download: file}, 'Download')]
      : [];
    say('saved', `Saved ${path}`, ...download, remark ? ` ${remark}` : '');
  } catch (error) {
    say('bad', error.message);
  }
  outputButtons.forEach(each => (each.disabled = false));
  button.focus();
}

for (const button of outputButtons) button.onclick = () => writeOutput(button);
$('open-results').onclick = $('finish').onclick = openResults;
