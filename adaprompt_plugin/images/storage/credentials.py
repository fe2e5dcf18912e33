"""A URL's password and query are kept out of its name, and so out of every output.

They stay in the memory of this process and its forks, and are put back for each request.
"""

import re
from posixpath import splitext

from ...utils.files import digest
from ...utils.image_names import URL

# A password may hold a slash, so we tell it from a port. On the web, a lone user may be a token.
LOGIN = re.compile(r'([^/@:?\[]*:(?!\d*(?:[/?]|$))[^@]*@(?:[^/@?]*@)*)')
WEB_LOGIN = re.compile(r'([^/?#]*@)')
QUERY = re.compile(r'\?[\w.-]+=')  # Elsewhere than on the web, a lone ? is a wildcard.
# How S3, Google Cloud, CloudFront and Azure sign a URL, and all the parameters that come with that.
SIGNED = ({'x-amz-signature'}, {'x-goog-signature'}, {'signature', 'expires'}, {'sig', 'sv'})
SIGNING = re.compile(
    r'x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id'
    r'|s(ig|v|s|rt|p|e|t|pr|r|i|ip|k\w+)'
)

_logins: dict[str, str] = {}  # By scheme and host.
_queried: dict[str, str] = {}  # By name, the URL with its query.


def public_name(given: str, remember: bool = True) -> str:
    """The name of what the user gave. With `remember`, requests for it use these credentials.

    A query may choose among several pictures, so all of it but a signature becomes a hash.
    """
    if not (found := URL.match(given)):
        return given
    scheme, rest = found[0], given[found.end() :]
    login = LOGIN.match(rest) or (WEB_LOGIN.match(rest) if is_web(scheme) else None)
    name = url = scheme + rest[login.end() if login else 0 :]
    if query := re.search(r'\?', url) if is_web(url) else QUERY.search(url):
        name = url[: query.start()]
        if choice := _without_signature(url[query.start() + 1 :]):
            stem, suffix = splitext(name if name != origin(name) else f'{name}/')
            name = f'{stem}~{digest(choice)}{suffix}'
    if remember and login:
        _logins[origin(url)] = login[0]
    if remember and query:
        _queried[name] = url
    return name


def _without_signature(query: str) -> list[str]:
    pairs = [(pair.partition('=')[0].lower(), pair) for pair in query.split('&') if pair]
    is_signed = any(needed <= dict(pairs).keys() for needed in SIGNED)
    return [pair for key, pair in pairs if not (is_signed and SIGNING.fullmatch(key))]


def with_credentials(name: str) -> str:
    url = _queried.get(name, name)
    return url.replace('://', f'://{_logins.get(origin(url), "")}', 1)


def has_credentials(name: str) -> bool:
    return with_credentials(name) != name


def origin(url: str) -> str:
    """The scheme and the host or bucket."""
    scheme, _, rest = url.partition('://')
    return f'{scheme}://{re.split("[/?]", rest, maxsplit=1)[0]}'


def is_web(url: str) -> bool:
    return url.partition('://')[0].lower().endswith(('http', 'https'))
