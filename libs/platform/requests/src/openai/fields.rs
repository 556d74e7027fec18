//! Parses a request's body. Each supported field is removed as it is read, and any left over is refused rather than
//! ignored.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{Invalid, in_range};

const MAX_LOGPROBS: i64 = 20;

pub struct BodyFields {
    fields: Map<String, Value>,
    /// The prefix for field names in errors, such as `messages[0].` for a nested object.
    path: String,
}

impl BodyFields {
    pub fn parse(body: &[u8]) -> Result<Self, Invalid> {
        let fields = serde_json::from_slice(body);
        Ok(Self::new(
            fields.map_err(|error| Invalid(format!("the body is not a JSON object: {error}")))?,
            String::new(),
        ))
    }

    /// Null fields are dropped, because clients send null for what they leave out.
    pub fn new(mut fields: Map<String, Value>, path: String) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self { fields, path }
    }

    pub fn take<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>, Invalid> {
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

    pub fn require<T: DeserializeOwned>(&mut self, field: &str) -> Result<T, Invalid> {
        self.take(field)?.ok_or_else(|| self.invalid(field, "it is required"))
    }

    pub fn flag(&mut self, field: &str) -> Result<bool, Invalid> {
        Ok(self.take(field)?.unwrap_or(false))
    }

    /// Reads how many alternatives to list for each token's log-probability.
    pub fn alternatives(&mut self, field: &str) -> Result<Option<usize>, Invalid> {
        let count = self.take(field)?.map(|count| in_range(field, count, 0..=MAX_LOGPROBS));
        Ok(count.transpose()?.map(|count| count as usize))
    }

    /// Reads a chat's limit on output, which has two names.
    pub fn max_tokens(&mut self) -> Result<Option<i32>, Invalid> {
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
    pub fn pass_over<T: DeserializeOwned>(&mut self, fields: &[&str]) -> Result<(), Invalid> {
        fields.iter().try_for_each(|field| self.take::<T>(field).map(drop))
    }

    pub fn finish(self) -> Result<(), Invalid> {
        self.finish_with("not supported")
    }

    /// Refuses the first field that is left, with `problem`.
    pub fn finish_with(self, problem: &str) -> Result<(), Invalid> {
        self.fields.keys().next().map_or(Ok(()), |field| Err(self.invalid(&format!("{field:.100}"), problem)))
    }

    pub fn invalid(&self, field: &str, problem: impl std::fmt::Display) -> Invalid {
        Invalid(format!("{}{field}: {:.300}", self.path, problem.to_string()))
    }
}
