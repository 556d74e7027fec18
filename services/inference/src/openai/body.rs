//! Parses a request's body. Each supported field is removed as it is read, and any left over is refused rather than
//! ignored.

use gauntlet_engine::GenerateRequest;
use gauntlet_proto::v1::{GenerationParams, StoppingWords};
use gauntlet_requests::{MAX_CANDIDATES, in_range};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::Error;

const MAX_LOGPROBS: i64 = 20;
/// The most log-probabilities in one response, alternatives included. They take most of a response's memory.
const MAX_SCORES: usize = 1 << 19;

pub struct BodyFields {
    fields: Map<String, Value>,
    /// The prefix for field names in errors, such as `messages[0].` for a nested object.
    path: String,
}

impl BodyFields {
    pub fn parse(body: &[u8]) -> Result<Self, Error> {
        let fields = serde_json::from_slice(body);
        Ok(Self::new(
            fields.map_err(|error| Error::invalid(format!("the body is not a JSON object: {error}")))?,
            String::new(),
        ))
    }

    /// Null fields are dropped, because clients send null for what they leave out.
    pub fn new(mut fields: Map<String, Value>, path: String) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self { fields, path }
    }

    pub fn take<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>, Error> {
        // A slider or a YAML file may give a count as 40.0.
        let whole = |value: Value| match value.as_f64() {
            Some(number) if value.is_f64() && number == f64::from(number as i32) => json!(number as i32),
            _ => value,
        };
        let value = self.fields.remove(field).map(whole).map(serde_json::from_value).transpose();
        value.map_err(|error| self.invalid(field, error))
    }

    pub fn get(&self, field: &str) -> Option<&Value> {
        self.fields.get(field)
    }

    pub fn require<T: DeserializeOwned>(&mut self, field: &str) -> Result<T, Error> {
        self.take(field)?.ok_or_else(|| self.invalid(field, "it is required"))
    }

    pub fn flag(&mut self, field: &str) -> Result<bool, Error> {
        Ok(self.take(field)?.unwrap_or(false))
    }

    /// Reads how many alternatives to list for each token's log-probability.
    pub fn alternatives(&mut self, field: &str) -> Result<Option<usize>, Error> {
        Ok(self
            .take(field)?
            .map(|count| in_range(field, count, 0..=MAX_LOGPROBS))
            .transpose()?
            .map(|count| count as usize))
    }

    /// Reads a chat's limit on output, which has two names.
    pub fn max_tokens(&mut self) -> Result<Option<i32>, Error> {
        match (self.take::<i32>("max_completion_tokens")?, self.take("max_tokens")?) {
            (Some(new), Some(old)) if new != old => {
                Err(self.invalid("max_tokens", "differs from max_completion_tokens"))
            }
            (new, old) => Ok(new.or(old)),
        }
    }

    /// Accepts an unsupported field if it has its default value, which many clients send.
    pub fn allow(&mut self, field: &str, default: &Value) {
        let is_default = |given: &Value| given == default || (given.is_number() && given.as_f64() == default.as_f64());
        if self.fields.get(field).is_some_and(is_default) {
            self.fields.remove(field);
        }
    }

    /// Accepts and ignores fields that cannot change the reply.
    pub fn pass_over<T: DeserializeOwned>(&mut self, fields: &[&str]) -> Result<(), Error> {
        fields.iter().try_for_each(|field| self.take::<T>(field).map(drop))
    }

    pub fn finish(self) -> Result<(), Error> {
        self.fields.keys().next().map_or(Ok(()), |field| Err(self.invalid(&format!("{field:.100}"), "not supported")))
    }

    pub fn invalid(&self, field: &str, problem: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}{field}: {:.300}", self.path, problem.to_string()))
    }
}

/// The fields that a completion and a chat completion share.
pub struct Common {
    pub model: String,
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
        body.pass_over::<String>(&["user", "safety_identifier", "service_tier", "request_id"])?;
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
            return Err(body.invalid("stream_options", "needs stream to be true"));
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
