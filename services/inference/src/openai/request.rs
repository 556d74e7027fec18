//! The body of a completion request. A parameter that is not honoured is refused, never ignored.

use gauntlet_chat::{MAX_CANDIDATES, Settings, in_range};
use gauntlet_engine::GenerateRequest;
use gauntlet_proto::v1::{ChatSettings, GenerationParams, StoppingWords};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::Error;
use crate::replica::{Replica, generate_request};

const MAX_LOGPROBS: i64 = 20;
/// Every choice repeats the prompt's scores, so this bounds the response.
const MAX_ECHOED_SCORES: usize = 1 << 17;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct CompletionRequest {
    pub model: Option<String>,
    prompt: Prompt,
    n: Option<i32>,
    max_tokens: Option<u32>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i32>,
    min_p: Option<f64>,
    presence_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    stop: Option<Stop>,
    seed: Option<Seed>,
    ignore_eos: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    logprobs: Option<i64>,
    pub echo: Option<bool>,
    pub return_tokens_as_token_ids: Option<bool>,
    // Clients send these at their defaults, which are the only values honoured.
    best_of: Option<i32>,
    logit_bias: Option<Map<String, Value>>,
    suffix: Option<String>,
    #[serde(rename = "user")]
    _user: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one text, or one list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    BatchOfOne([Box<Prompt>; 1]),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl CompletionRequest {
    pub fn parse(body: &[u8]) -> Result<Self, Error> {
        let body: Value =
            serde_json::from_slice(body).map_err(|error| Error::invalid(format!("the body is not JSON: {error}")))?;
        let request: Self =
            serde_path_to_error::deserialize(body).map_err(|error| Error::invalid(error.to_string()))?;
        for (field, unsupported) in [
            ("best_of", request.best_of.is_some_and(|best_of| best_of != request.n.unwrap_or(1))),
            ("logit_bias", request.logit_bias.as_ref().is_some_and(|bias| !bias.is_empty())),
            ("suffix", request.suffix.as_ref().is_some_and(|suffix| !suffix.is_empty())),
        ] {
            if unsupported {
                return Err(Error::invalid(format!("{field}: not supported")));
            }
        }
        Ok(request)
    }

    pub fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    /// The engine's request, and the prompt's text if it came as text.
    pub async fn job(&self, replica: &Replica) -> Result<(Option<String>, GenerateRequest), Error> {
        let (settings, echo) = (self.settings()?, self.echo == Some(true));
        let max_tokens = self.max_tokens.unwrap_or(16) as usize;
        if max_tokens == 0 && !echo {
            return Err(Error::invalid("max_tokens: must be at least 1, unless echo is set"));
        }
        let logprobs = self.logprobs.map(|count| in_range("logprobs", count, 0..=MAX_LOGPROBS)).transpose()?;
        let mut prompt = &self.prompt;
        let (text, tokens) = loop {
            match prompt {
                Prompt::Text(text) => break (Some(text.clone()), replica.encode(text.clone()).await?),
                Prompt::Tokens(tokens) => break (None, tokens.clone()),
                Prompt::BatchOfOne([only]) => prompt = only,
            }
        };
        let seed = self.seed.map(|seed| match seed {
            Seed::Unsigned(seed) => seed,
            Seed::Signed(seed) => seed.cast_unsigned(),
        });
        let job = GenerateRequest {
            max_tokens,
            ignore_eos: self.ignore_eos == Some(true),
            logprobs: logprobs.map(|count| count as usize),
            score_prompt: echo && logprobs.is_some(),
            ..generate_request(tokens, &settings, seed)
        };
        if job.score_prompt {
            in_range("echo: n times the prompt's tokens", job.candidates * job.prompt.len(), 0..=MAX_ECHOED_SCORES)?;
        }
        Ok((text, job))
    }

    /// OpenAI's defaults apply here, not the replica's.
    fn settings(&self) -> Result<Settings, Error> {
        let words = match &self.stop {
            None => Vec::new(),
            Some(Stop::One(word)) => vec![word.clone()],
            Some(Stop::Many(words)) => words.clone(),
        };
        let params = GenerationParams {
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: Some(self.top_k.filter(|&top_k| top_k != -1).unwrap_or(0)),
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            stopping_words: Some(StoppingWords { words }),
            best_of: Some(in_range("n", self.n.unwrap_or(1), 1..=MAX_CANDIDATES as i32)?),
            ..GenerationParams::default()
        };
        let settings = Settings::resolve(&ChatSettings { generation_params: Some(params), formatter: None }, true);
        settings.map_err(|error| Error::invalid(error.0.replacen("stopping_words", "stop", 1)))
    }
}
