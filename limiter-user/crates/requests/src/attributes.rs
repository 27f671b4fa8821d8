//! Reads the attributes that rules match on from a request's headers.

use std::net::IpAddr;

use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};
use limiter_policy::request::{Holder, Key, RequestRule, Target};

use crate::{CheckRequest, proxies::Proxies};

const AUTHORIZATION: &str = "authorization";
static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
static URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
/// Many frameworks let these headers turn a POST into another method.
static OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];

pub(crate) struct Attributes<'a> {
    pub client: IpAddr,
    /// The URI, or `None` unless the proxy sent exactly one.
    pub target: Option<Target<'a>>,
    /// Every method that the application might take the request for.
    methods: Vec<&'a [u8]>,
    headers: &'a HeaderMap,
}

impl<'a> Attributes<'a> {
    pub(crate) fn of(
        &CheckRequest { peer, headers, .. }: &CheckRequest<'a>,
        proxies: &Proxies,
    ) -> Self {
        let values =
            |name: &HeaderName| headers.get_all(name).into_iter().map(HeaderValue::as_bytes);
        let mut methods = Vec::from_iter(values(&METHOD));
        if !methods.is_empty() {
            methods.extend(OVERRIDES.iter().flat_map(values));
        }
        let mut uris = values(&URI);
        let target = uris.next().filter(|_| uris.next().is_none()).map(Target::new);
        Self { client: proxies.client(peer, values(&FOR)), target, methods, headers }
    }

    pub(crate) fn match_rule(&self, rule: &RequestRule) -> bool {
        rule.matches.accepts(self.client, &self.methods, self.target.as_ref())
    }

    /// Returns `None` if the key is too long, or if there are two different ones: the application
    /// might read either, and the client could vary the other to get a new bucket each time. Two
    /// words after an `Authorization` scheme count as two keys.
    pub(crate) fn key(&self, holder: &Holder) -> Option<Key> {
        let by_address = || Key::of_network(holder.network(self.client));
        let name = match holder {
            Holder::Total => return Some(Key::default()),
            Holder::Network(_) => return Some(by_address()),
            Holder::Header(name) => name,
        };
        let named = self.headers.iter().filter(|(sent, _)| is_spelling_of(sent.as_str(), name));
        let mut secrets = named.map(|(_, value)| secret(name, value.as_bytes()));
        match secrets.next().unwrap_or_default() {
            first if first.len() > Key::MAX_BYTES || secrets.any(|other| other != first) => None,
            words if name == AUTHORIZATION && words.iter().any(u8::is_ascii_whitespace) => None,
            [] => Some(by_address()),
            secret => Some(Key::of_secret(secret)),
        }
    }
}

/// Compares header names as CGI does, for which a hyphen and an underscore are the same.
fn is_spelling_of(sent: &str, name: &str) -> bool {
    let fold = |byte| if byte == b'_' { b'-' } else { byte };
    sent.len() == name.len() && sent.bytes().map(fold).eq(name.bytes().map(fold))
}

/// Returns the key in a header's value. The scheme of `Authorization` is left out, because it can
/// be spelled and spaced in many ways.
fn secret<'a>(name: &str, value: &'a [u8]) -> &'a [u8] {
    let value = value.trim_ascii();
    match value.iter().position(u8::is_ascii_whitespace) {
        Some(space) if name == AUTHORIZATION => value[space..].trim_ascii(),
        _ => value,
    }
}
