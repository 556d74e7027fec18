//! Parses the URL of a server under test.

use gauntlet_proto::v1::TextApi;
use gauntlet_requests::Invalid;
use reqwest::Url;

const SYSTEM_ONE: &str = "/systemone";

/// `grpc://host:port` or `host:port` for our gRPC, and `http://` or `https://` for OpenAI's API and System
/// One's.
#[derive(Clone, Debug)]
pub struct Address {
    pub(super) url: Url,
    /// The API that the URL's path names, if it names one.
    pub api: TextApi,
    /// Whether the path is that of `/v1/systemone`.
    pub takes_only_questions: bool,
}

impl std::str::FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |problem: &str| Invalid(format!("url: {problem}"));
        let whole = if text.contains("://") { text.to_owned() } else { format!("grpc://{text}") };
        let mut url = Url::parse(&whole).map_err(|error| invalid(&error.to_string()))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(invalid("it is written into the report, so it may hold no user, password or query"));
        }
        let path = url.path().trim_end_matches('/').to_owned();
        match url.scheme() {
            "grpc" if url.port().is_some() && path.is_empty() => {
                return Ok(Self { url, api: TextApi::Unspecified, takes_only_questions: false });
            }
            "http" | "https" => {}
            _ => return Err(invalid("expected http://host:port for OpenAI's API, or grpc://host:port for Gauntlet's")),
        }
        let routes = [
            ("/chat/completions", TextApi::Chat),
            ("/completions", TextApi::Completions),
            (SYSTEM_ONE, TextApi::Unspecified),
        ];
        let named = routes.into_iter().find_map(|(route, api)| Some((path.strip_suffix(route)?, api)));
        let (base, api) = named.unwrap_or((&path, TextApi::Unspecified));
        let is_version = |part: &str| matches!(part.as_bytes(), [b'v', b'0'..=b'9', ..]);
        let is_whole = named.is_some() || base.split('/').any(is_version);
        url.set_path(&if is_whole { format!("{base}/") } else { format!("{base}/v1/") });
        Ok(Self { url, api, takes_only_questions: path.ends_with(SYSTEM_ONE) })
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.url.as_str().trim_end_matches('/'))
    }
}

impl Address {
    pub fn is_grpc(&self) -> bool {
        self.url.scheme() == "grpc"
    }

    /// `host:port`.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.url.host_str().unwrap_or_default(), self.url.port_or_known_default().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_be_written_as_any_client_takes_it() {
        for (given, base, api) in [
            ("http://127.0.0.1:8000", "http://127.0.0.1:8000/v1", TextApi::Unspecified),
            ("HTTP://127.0.0.1:8000/v1/", "http://127.0.0.1:8000/v1", TextApi::Unspecified),
            ("https://localhost/team/v1/chat/completions", "https://localhost/team/v1", TextApi::Chat),
            ("http://localhost/completions", "http://localhost", TextApi::Completions),
            ("http://localhost/v1/systemone", "http://localhost/v1", TextApi::Unspecified),
            ("localhost:7070", "grpc://localhost:7070", TextApi::Unspecified),
        ] {
            let address: Address = given.parse().unwrap();
            assert_eq!((address.to_string().as_str(), address.api), (base, api));
        }
        for wrong in ["", "localhost", "ftp://localhost:1", "localhost:1/v1", "http://me:secret@localhost"] {
            let Invalid(message) = wrong.parse::<Address>().unwrap_err();
            assert!(message.starts_with("url: ") && !message.contains("secret"), "{message}");
        }
    }
}
