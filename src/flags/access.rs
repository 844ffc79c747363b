//! Who may call the server.

use std::str::FromStr;

use anyhow::Result;
use pypto_common::refuse;

/// The flag, else the first variable that is not blank. No error repeats the key.
pub fn api_key(flag: Option<String>) -> Result<Option<String>> {
    let variables = ["PYPTO_API_KEY", "VLLM_API_KEY"].into_iter().filter_map(std::env::var_os);
    let variable = variables.map(|key| key.to_string_lossy().into_owned()).find(|key| !key.trim().is_empty());
    let key = flag.or(variable).map(|key| key.trim().to_owned());
    if key
        .as_ref()
        .is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| (b' '..=b'~').contains(&byte)))
    {
        refuse!(
            "--api-key, PYPTO_API_KEY or VLLM_API_KEY: expected printable ASCII, which is what a header can carry"
        );
    }
    Ok(key)
}

/// Separated by commas, or a JSON list as vLLM takes them.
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
