// How right the labels are: the bound, the answers that remain, and each class's precision and
// recall.

// A lower bound is rounded down, so that the page never claims more than is known.
const atLeast = percent => `${(Math.floor(10 * percent + 1e-9) / 10).toFixed(1)}%`;
const about = percent => `${percent < 100 ? Math.min(99, Math.round(percent)) : 100}%`;

function commonestRemark({no_better_than_commonest: noBetter, commonest, commonest_share: share}) {
  return noBetter
    ? `That is no better than calling every image “${commonest}”, which has ${about(share)} of them.`
    : '';
}

function outlook({target, reached, reachable, remaining, estimate, cannot_tell: unsure, done}) {
  if (reached) return `Target of ${target}% reached`;
  if (target && !reachable) {
    return `${target}% is out of reach, with ${number(unsure)} that you cannot tell`;
  }
  if (done) return 'Every image has an answer';
  const guess = `The model guesses ${about(estimate)}`;
  return target
    ? `About ${counted(remaining, 'more answer')} to reach ${target}%. ${guess}`
    : guess;
}

function verdict() {
  const {progress} = link.state;
  const {target, reached, bound, checked, cannot_tell: unsure, images} = progress;
  const opening = reached
    ? `The target of ${target}% is reached.`
    : progress.done
      ? 'Nothing is left to ask.'
      : '';
  const promise = `With 95% confidence, at least ${atLeast(bound)} of the ${number(images)} labels are right.`;
  const hint = target ? '' : 'To measure the model’s labels too, run the command with --target.';
  return [
    opening,
    promise,
    commonestRemark(progress),
    `You checked ${number(checked)}${unsure ? `, and could not tell ${number(unsure)}` : ''}.`,
    progress.done ? '' : hint,
  ]
    .join(' ')
    .trim();
}

function showProgress() {
  const {progress} = link.state;
  const {target, bound, answered, images} = progress;
  write($('bound'), target ? `At least ${atLeast(bound)} right` : counted(answered, 'answer'));
  write(
    $('count'),
    target
      ? `· ${number(answered)} of ${number(images)} answered`
      : `· ${counted(images, 'image')}`,
  );
  const failure = link.state.failure && `The model has stopped learning: ${link.state.failure}`;
  write($('outlook'), failure ?? `${outlook(progress)}. ${commonestRemark(progress)}`);
  $('meter').hidden = !target;
  $('meter').className = progress.reached ? 'reached' : '';
  $('meter').firstChild.style.width = `${bound}%`;
  $('meter').lastChild.style.left = `${target}%`;
}

function intervalCell(heading, interval) {
  const cell = element('td', {title: heading}, interval ? about(interval.estimate) : '–');
  if (!interval) return cell;
  const bar = element('i');
  const tick = element('b');
  tick.style.left = `${interval.estimate}%`;
  Object.assign(bar.style, {
    marginLeft: `${interval.low}%`,
    width: `${interval.high - interval.low}%`,
  });
  const ends = `at least ${Math.floor(interval.low)}%`;
  cell.append(' ', element('small', {}, ends), element('div', {className: 'interval'}, bar, tick));
  return cell;
}

function classRow({name, labelled, checked, precision, recall}) {
  const onclick = () => startHunt(name);
  return element(
    'tr',
    {},
    element('th', {scope: 'row'}, name),
    element('td', {title: 'Checked'}, `${number(checked)} / ${number(labelled)}`),
    intervalCell('Precision', precision),
    intervalCell('Recall', recall),
    element('td', {}, element('button', {onclick, ariaLabel: `Find more of ${name}`}, 'Find more')),
  );
}

async function openQuality() {
  try {
    fill($('class-rows'), (await ask('quality')).classes.map(classRow));
  } catch (error) {
    return notify(error.message, true);
  }
  const remark = commonestRemark(link.state.progress);
  write(
    $('commonest'),
    remark && `The labels seem about ${about(link.state.progress.estimate)} right. ${remark}`,
  );
  $('quality').showModal();
}

$('open-quality').onclick = openQuality;
