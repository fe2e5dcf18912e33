"""ADAPT, ECALP and MOON have no trace. Each is held to its equations, written out in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from small import DIM, build_method

from adaprompt_plugin import UserError
from adaprompt_plugin.backbones import OpenCLIP

CLASSES = ['cat', 'dog', 'ship', 'frog', 'truck']


@pytest.fixture(scope='module')
def backbone(fitted_clip):
    return OpenCLIP(fitted_clip)


def unit(x):
    return F.normalize(x, dim=-1)


def entropy(p):
    return -(p * p.log()).sum(dim=-1)


def world(model, count):
    """The texts, the logit scale, and images of all classes but the last, many of them unclear."""
    text, generator = unit(model.prompts.untouched[0]).double(), torch.Generator().manual_seed(0)
    labels = torch.randint(len(text) - 1, (count,), generator=generator)
    noise = torch.randn(count, DIM, generator=generator).double()
    duals = torch.linalg.pinv(text).T  # Each raises one class's logit alone.
    images = unit(duals.sum(dim=0) + 0.4 * duals[labels] + 0.15 * noise)
    return text, float(model.backbone.logit_scale), images


def play(model, images, batch_size):
    return torch.cat([model.step(batch) for batch in images.split(batch_size)]).double()


def adapt(text, logit_scale, images, slots, alpha=0.9, s=10):
    banks, means, identity = [[] for _ in text], text.clone(), torch.eye(DIM).double()
    for z in images:
        logits = logit_scale * text @ z
        p, y = logits.softmax(dim=0), logits.argmax()
        bank = banks[y] = sorted([*banks[y], (entropy(p), p[y], z)], key=lambda e: e[0])[:slots]
        if any(stored is z for _, _, stored in bank):
            weighted = [(w, e) for _, w, e in bank] + [(p[y], z)]
            mean = sum(w * e for w, e in weighted) / sum(w for w, _ in weighted)
            means[y] = alpha * mean + (1 - alpha) * text[y]
            residuals = torch.stack([e - means[k] for k, b in enumerate(banks) for _, _, e in b])
            n = len(residuals)
            m = residuals.T.cov() if n > 1 else identity
            a = DIM * torch.linalg.pinv((n - 1) * m + m.trace() * identity)
        u = torch.stack([z @ a @ mu - mu @ a @ mu / 2 for mu in means]).log_softmax(dim=0)
        for k, bank in enumerate(banks):
            u[k] += s / (2 * n) * sum(w * (z @ e) for _, w, e in bank)
        yield logits * ((u - u.max()) / s).exp()


@pytest.mark.parametrize(('slots', 'batch_size'), [(16, 64), (3, 1)])
def test_adapt_follows_its_equations(backbone, slots, batch_size):
    model = build_method('adapt', backbone, CLASSES, slots=slots)
    text, scale, images = world(model, 160)
    expected = torch.stack(list(adapt(text, scale, images, slots)))
    torch.testing.assert_close(play(model, images, batch_size), expected, atol=1e-3, rtol=1e-3)
    assert slots * (len(CLASSES) - 1) < model.updates < len(images)  # It replaced, and it refused.


def ecalp(text, images, nodes):
    classes, context = len(text), text.var(dim=0)
    near, y = {}, torch.eye(classes + len(images), classes).double()
    for new, z in enumerate(images):
        near.pop(new - nodes, None)
        near[new] = []
        for old in near:
            similarity = unit(context * images[old]) @ z
            near[old].append((similarity, new))
            near[new] += [(similarity, old)] * (old != new)
        w = torch.zeros(len(y), len(y)).double()
        for i in near:
            near[i] = sorted(((s, j) for s, j in near[i] if j in near), reverse=True)[:8]
            for s, j in near[i]:
                w[classes + i, classes + j] = s**10
            for k in (text @ images[i]).argsort()[-3:]:
                w[classes + i, k] = (text[k] @ images[i]) ** 10
        d = torch.diag(1 / ((w + w.T).sum(dim=1).sqrt() + 1e-6))
        for _ in range(3):
            y[classes:] = (d @ (w + w.T) @ d @ y)[classes:]
        yield 10_000 * y[classes + new]
        y[classes:] *= F.one_hot(y[classes:].argmax(dim=1), classes) / 5


@pytest.mark.parametrize(('nodes', 'batch_size'), [(2048, 64), (20, 1)])
def test_ecalp_follows_its_equations_on_the_latest_images(backbone, nodes, batch_size):
    model = build_method('ecalp', backbone, CLASSES, nodes=nodes)
    text, _, images = world(model, 50)
    expected = torch.stack(list(ecalp(text, images, nodes)))
    torch.testing.assert_close(play(model, images, batch_size), expected, atol=1e-3, rtol=1e-3)


def test_ecalp_predicts_from_the_texts_at_first_and_then_from_its_graph_too(backbone):
    model = build_method('ecalp', backbone, CLASSES)
    text, _, images = world(model, 200)
    plain = (images @ text.T).argmax(dim=1)
    assert torch.equal(model.predict(images).argmax(dim=1), plain)
    model.step(images[:100])
    logits = model.predict(images[100:])
    assert (logits.argmax(dim=1) == plain[100:]).float().mean() > 0.6
    assert ((logits > 0).sum(dim=1) > 3).any()  # An image links to three texts only.


def moon(text, logit_scale, z):
    def f(r):
        r = r.clamp(0, 0.999)
        return (r * DIM - r**3) / (1 - r**2)

    q = p = (logit_scale * z @ text.T).softmax(dim=1)
    w, neighbours = torch.zeros(len(z), len(z)).double(), min(3, len(z) - 1)
    for i in range(len(z)):
        for j in (z @ z[i]).argsort(descending=True)[1 : 1 + neighbours]:
            w[i, j] = z[i] @ z[j]
    mu, kappa = text.clone(), f((p * (z @ text.T)).sum(dim=0) / p.sum(dim=0))
    c = (p.mean(dim=0) * p.amax(dim=0)).sqrt()
    c = c / c.max()
    for _ in range(11):
        likelihood = kappa * (z @ mu.T) + (DIM - 1) / 2 * kappa.log() - kappa
        q = p * (likelihood / 50 + (w + w.T) @ q / (2 * neighbours)).exp()
        q = q / q.sum(dim=1, keepdim=True)
        g = 1 - entropy(q) / math.log(len(text))
        for k in range(len(text)):
            n = (q.argmax(dim=1) == k).sum()
            b = n / (n + 1 / c[k])
            r = b * (g * q[:, k]) @ z / (g * q[:, k]).sum() + (1 - b) * text[k]
            mu[k], kappa[k] = unit(r), f(r.norm()).clamp(max=500)
    return q


@pytest.mark.parametrize('count', [2, 4, 64])
def test_moon_follows_its_equations(backbone, count):
    model = build_method('moon', backbone, CLASSES)
    text, scale, images = world(model, count)
    expected = moon(text, scale, images).log()
    torch.testing.assert_close(play(model, images, count), expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(model.step(images[:1]), model.predict(images[:1]))


@pytest.mark.parametrize('method', ['adapt', 'ecalp', 'moon'])
def test_copies_of_one_image_keep_its_label_among_two_classes(backbone, method):
    model = build_method(method, backbone, CLASSES[:2])
    copies = model.prompts.untouched[0, 1].expand(40, -1)
    assert model.step(copies).argmax(dim=1).tolist() == [1] * 40


@pytest.mark.parametrize(
    ('method', 'option', 'value'),
    [('adapt', 'slots', 0), ('adapt', 'alpha', 1.5), ('adapt', 'scale', 0), ('ecalp', 'nodes', 7)],
)
def test_an_impossible_option_is_refused(backbone, method, option, value):
    with pytest.raises(UserError, match=option):
        build_method(method, backbone, **{option: value})
