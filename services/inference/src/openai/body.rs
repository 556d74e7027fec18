//! The fields that every kind of completion has, and the limits on them.

use gauntlet_engine::GenerateRequest;
use gauntlet_proto::v1::{GenerationParams, StoppingWords};
use gauntlet_requests::openai::BodyFields;
use gauntlet_requests::{MAX_CANDIDATES, in_range};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::Error;

/// The most log-probabilities in one response, alternatives included. They take most of a response's memory.
const MAX_SCORES: usize = 1 << 19;

/// The fields that a completion and a chat completion share.
pub struct Common {
    pub model: String,
    /// The response's id, after its prefix. As in vLLM, it is the `request_id`, if there is one.
    pub id: String,
    pub n: usize,
    /// Only the parameters that the request itself sets.
    pub params: GenerationParams,
    pub seed: Option<u64>,
    pub ignore_eos: bool,
    /// It is `None` for plain text.
    pub response_format: Option<Value>,
    pub tokens_as_ids: bool,
    pub stream: bool,
    pub stream_usage: bool,
    /// Whether every chunk has the usage so far, as vLLM's `continuous_usage_stats` asks.
    pub running_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of texts")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

impl Common {
    pub fn take(body: &mut BodyFields) -> Result<Self, Error> {
        // These are for a provider's records, billing and caches.
        body.pass_over::<String>(&["user", "safety_identifier", "service_tier"])?;
        body.pass_over::<String>(&["prompt_cache_key", "prompt_cache_retention"])?;
        body.pass_over::<Map<String, Value>>(&["metadata"])?;
        body.pass_over::<bool>(&["store"])?;
        for (field, default) in [
            ("logit_bias", json!({})),
            ("min_tokens", json!(0)),
            ("stop_token_ids", json!([])),
            ("use_beam_search", json!(false)),
            ("length_penalty", json!(1)),
            ("skip_special_tokens", json!(true)),
            ("include_stop_str_in_output", json!(false)),
            ("priority", json!(0)),
            ("repeat_penalty", json!(1)),
            ("stop", json!("")),
            ("cache_prompt", json!(true)),
            ("response_format", json!({"type": "text"})),
        ] {
            body.allow(field, &default);
        }
        let mut options = BodyFields::new(body.take("stream_options")?.unwrap_or_default(), "stream_options.".into());
        let running_usage = options.flag("continuous_usage_stats")?;
        let stream_usage = options.flag("include_usage")? || running_usage;
        options.pass_over::<bool>(&["include_obfuscation"])?;
        options.finish()?;
        let stream = body.flag("stream")?;
        if stream_usage && !stream {
            return Err(body.invalid("stream_options", "needs stream to be true").into());
        }
        let params = GenerationParams {
            temperature: body.take("temperature")?,
            top_p: body.take("top_p")?,
            top_k: body.take("top_k")?.map(|top_k| if top_k == -1 { 0 } else { top_k }),
            min_p: body.take("min_p")?,
            presence_penalty: body.take("presence_penalty")?,
            frequency_penalty: body.take("frequency_penalty")?,
            repetition_penalty: body.take("repetition_penalty")?,
            stopping_words: body.take("stop")?.map(|stop| match stop {
                Stop::One(word) => StoppingWords { words: vec![word] },
                Stop::Many(words) => StoppingWords { words },
            }),
            ..GenerationParams::default()
        };
        Ok(Self {
            model: body.take("model")?.unwrap_or_default(),
            id: match body.take::<String>("request_id")? {
                Some(id) => format!("{id:.128}"),
                None => format!("{:032x}", rand::random::<u128>()),
            },
            n: in_range("n", body.take("n")?.unwrap_or(1), 1..=MAX_CANDIDATES as i64)? as usize,
            params,
            seed: body.take("seed")?.map(|seed| match seed {
                Seed::Unsigned(seed) => seed,
                Seed::Signed(seed) => seed.cast_unsigned(),
            }),
            ignore_eos: body.flag("ignore_eos")?,
            response_format: body.take::<Map<_, _>>("response_format")?.map(Value::from),
            tokens_as_ids: body.flag("return_tokens_as_token_ids")?,
            stream,
            stream_usage,
            running_usage,
        })
    }
}

/// The most tokens of each candidate that may have log-probabilities.
pub fn most_scored_tokens(candidates: usize, logprobs: Option<usize>) -> usize {
    logprobs.map_or(usize::MAX, |alternatives| MAX_SCORES / candidates / (alternatives + 1))
}

/// `prompts` is the number of requests whose choices share the response.
pub fn check_scores(request: &GenerateRequest, prompts: usize) -> Result<(), Error> {
    let tokens = request.max_tokens + request.score_from.map_or(0, |_| request.prompt.len());
    let most = most_scored_tokens(prompts * request.candidates, request.logprobs);
    Ok(in_range(
        "logprobs: with this many choices and alternatives, the number of tokens in each choice",
        tokens,
        0..=most,
    )
    .map(drop)?)
}

/// Renames the parameters in an error to OpenAI's names for them.
pub fn in_openai_terms(error: Error) -> Error {
    match error {
        Error::Invalid(invalid) => Error::invalid(invalid.0.replacen("stopping_words", "stop", 1).replacen(
            "max_output_tokens",
            "max_tokens",
            1,
        )),
        other => other,
    }
}
