//! Reads the server's address from `--url`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use pypto_common::{OrRefuse, refuse};
use reqwest::Url;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Models,
    Completions,
    ChatCompletions,
}

impl Route {
    /// Returns the route's path under the base URL.
    pub fn path(self) -> &'static str {
        match self {
            Self::Models => "models",
            Self::Completions => "completions",
            Self::ChatCompletions => "chat/completions",
        }
    }
}

/// Returns the base URL that the routes are under, and the route that `given` ends in, if any.
/// `given` may stop anywhere from the host to the route.
pub fn parse_address(given: &str) -> Result<(Url, Option<Route>)> {
    let full = if given.contains("://") { given.into() } else { format!("http://{given}") };
    let mut url = Url::parse(&full).context("--url").or_refuse()?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        refuse!("--url takes no user, password or query; --api-key gives a key");
    }
    match url.scheme() {
        "https" if !cfg!(feature = "https") => {
            refuse!("--url: this build was made without the https feature")
        }
        "http" | "https" => {}
        _ => refuse!("--url: expected one like http://127.0.0.1:8000"),
    }

    let path = url.path().trim_end_matches('/').to_owned();
    for route in [Route::ChatCompletions, Route::Completions] {
        if let Some(base) = path.strip_suffix(route.path()) {
            url.set_path(base);
            return Ok((url, Some(route)));
        }
    }
    let has_version = path.split('/').any(|part| matches!(part.as_bytes(), [b'v', b'0'..=b'9', ..]));
    url.set_path(&if has_version { format!("{path}/") } else { format!("{path}/v1/") });
    Ok((url, None))
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_stop_anywhere_before_the_route() {
        for (end, base, route) in [
            ("", "/v1/", None),
            ("/llm/", "/llm/v1/", None),
            ("/v1", "/v1/", None),
            ("/v1beta/openai/", "/v1beta/openai/", None),
            ("/v1/completions", "/v1/", Some(Route::Completions)),
            ("/api/chat/completions", "/api/", Some(Route::ChatCompletions)),
        ] {
            let (url, named) = parse_address(&format!("h:1{end}")).unwrap();
            assert_eq!((url.path(), named), (base, route));
        }
    }
}
