// The framed image, as large as the window. The keys go on working, and a click zooms in.

const ZOOM = 3;
const enlarged = $('lens').firstChild;

function enlarge() {
  if ($('viewer').open) return $('viewer').close();
  if (framed()) $('viewer').showModal();
  showAll();
}

function showViewer() {
  const item = framed();
  if (!item) $('viewer').close();
  if (!$('viewer').open) return;
  const {name, note} = describe(item);
  const src = source.picture(item.image, 'full');
  write($('viewed'), [name, note, data.paths[item.image]].filter(Boolean).join(' · '));
  if (enlarged.getAttribute('src') === src) return;
  // A browser would go on showing the previous picture until this one has arrived.
  enlarged.removeAttribute('src');
  enlarged.src = src;
  enlarged.style.cssText = '';
}

enlarged.onclick = event => {
  const zoomed = !enlarged.style.width;
  const {offsetX, offsetY} = event;
  enlarged.style.cssText = zoomed
    ? `width: ${100 * ZOOM}%; height: ${100 * ZOOM}%; cursor: zoom-out`
    : '';
  $('lens').scrollTo((ZOOM - 1) * offsetX, (ZOOM - 1) * offsetY);
};
$('enlarge').onclick = enlarge;
