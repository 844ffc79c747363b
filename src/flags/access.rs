//! Who may call the server.

use std::net::ToSocketAddrs;
use std::str::FromStr;

use anyhow::Result;
use pypto_common::refuse;

pub const KEY_VARIABLES: [&str; 2] = ["PYPTO_API_KEY", "VLLM_API_KEY"];

/// Returns the key from the flag, or else from the first variable that is set. No error repeats the key.
pub fn api_key(flag: Option<String>) -> Result<Option<String>> {
    let variable = |name| (name, std::env::var_os(name).map(|key| key.to_string_lossy().into_owned()));
    let mut first = None;
    for (source, key) in [("--api-key", flag)].into_iter().chain(KEY_VARIABLES.map(variable)) {
        let Some(key) = key.as_deref().map(str::trim) else { continue };
        // An empty secret or an unset shell variable looks like this, and whoever passed it on wanted a key.
        if key.is_empty() {
            refuse!("{source} is blank; give it a key, or leave it out altogether");
        }
        if !key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            refuse!("{source}: expected printable ASCII, which is what a header can carry");
        }
        first.get_or_insert(key.to_owned());
    }
    Ok(first)
}

/// Returns the names that a server on `host` answers to, or `None` for any. Beyond loopback its names cannot be known.
pub fn allowed_hosts(flag: Option<Hosts>, host: &str) -> Option<Vec<String>> {
    let is_loopback = || {
        let mut addresses = (host.trim_matches(['[', ']']), 0).to_socket_addrs().into_iter().flatten();
        addresses.any(|address| address.ip().to_canonical().is_loopback())
    };
    let mut names = flag.map(|Hosts(names)| names).or_else(|| is_loopback().then(Vec::new))?;
    names.push(canonical_name(host));
    (!names.contains(&"*".into())).then_some(names)
}

fn canonical_name(name: &str) -> String {
    name.trim().trim_end_matches('.').to_ascii_lowercase()
}

/// Host names, separated by commas.
#[derive(Clone)]
pub struct Hosts(Vec<String>);

impl FromStr for Hosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let names: Vec<_> = text.split(',').map(canonical_name).collect();
        let is_name = |name: &String| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        };
        match names.iter().all(|name| name == "*" || is_name(name)) {
            true => Ok(Self(names)),
            false => Err("expected * or names like llm.example.com, with no scheme or port"),
        }
    }
}

/// Web origins, separated by commas or in a JSON list as vLLM takes them.
#[derive(Clone)]
pub struct Origins(pub Vec<String>);

impl FromStr for Origins {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let listed = serde_json::from_str(text)
            .unwrap_or_else(|_| text.split(',').map(String::from).collect::<Vec<_>>());
        let origin = |given: &String| {
            let origin = given.trim().trim_end_matches('/');
            let is_host = |host: &str| !host.contains(['/', '*', '"', ' ']);
            match origin == "*"
                || origin.split_once("://").is_some_and(|(scheme, host)| is_host(scheme) && is_host(host))
            {
                true => Ok(origin.to_owned()),
                false => Err(format!("expected * or origins like https://example.com:8080, not {given:?}")),
            }
        };
        listed.iter().map(origin).collect::<Result<_, _>>().map(Self)
    }
}
