//! Reads a config's fields. An error names the field.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::FILE;
use crate::{Activation, Error, Heads};

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_SIZE: usize = 1024;

#[derive(Clone, Copy)]
pub struct ConfigFields<'a> {
    object: &'a Value,
    parent: Option<&'a str>,
}

impl<'a> ConfigFields<'a> {
    pub fn new(object: &'a Value) -> Self {
        Self { object, parent: None }
    }

    /// The object in `field`, unless it is absent or empty.
    pub fn child(self, field: &'a str) -> Result<Option<Self>, Error> {
        let object = self.get::<serde_json::Map<_, _>>(field)?.filter(|object| !object.is_empty());
        Ok(object.map(|_| Self { object: &self.object[field], parent: Some(field) }))
    }

    pub fn has(self, field: &str) -> bool {
        !self.object[field].is_null()
    }

    /// Null counts as absent.
    pub fn get<T: DeserializeOwned>(self, field: &str) -> Result<Option<T>, Error> {
        let value: Result<Option<T>, _> = serde::Deserialize::deserialize(&self.object[field]);
        value.map_err(|error| self.invalid(field, format_args!(": {error}")))
    }

    /// Reads a field that is on by default, and that an explicit null turns off.
    pub fn unless_null<T>(self, field: &str, read: impl FnOnce(&str) -> Result<T, Error>) -> Result<Option<T>, Error> {
        (self.object.get(field) != Some(&Value::Null)).then(|| read(field)).transpose()
    }

    pub fn flag(self, field: &str, default: bool) -> Result<bool, Error> {
        Ok(self.get(field)?.unwrap_or(default))
    }

    pub fn size(self, field: &str, default: Option<usize>) -> Result<usize, Error> {
        self.count(field, default, MAX_SIZE)
    }

    pub fn count(self, field: &str, default: Option<usize>, max: usize) -> Result<usize, Error> {
        self.within(field, self.required(field, default)?, max)
    }

    pub fn layers(self, field: &str) -> Result<usize, Error> {
        self.within(field, self.required(field, None)?, MAX_LAYERS)
    }

    pub fn positive(self, field: &str, default: Option<f32>) -> Result<f32, Error> {
        match self.required(field, default)? {
            value if value > 0.0 && value.is_finite() => Ok(value),
            value => Err(self.invalid(field, format_args!(" must be above 0, not {value}"))),
        }
    }

    pub fn activation(self, field: &str, default: Activation) -> Result<Activation, Error> {
        match self.get::<String>(field)?.as_deref() {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Activation::Silu),
            Some("gelu") => Ok(Activation::Gelu),
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Ok(Activation::GeluTanh),
            Some("relu") => Ok(Activation::Relu),
            Some(other) => Err(self.unsupported(field, other, "silu, gelu, gelu_new, gelu_pytorch_tanh or relu")),
        }
    }

    /// Reads the heads of plain multi-head attention, which divide the hidden size evenly.
    pub fn even_heads(self, field: &str, hidden_field: &str) -> Result<Heads, Error> {
        let (count, hidden) = (self.size(field, None)?, self.size(hidden_field, None)?);
        self.multiple(hidden_field, hidden, count)?;
        Ok(Heads { queries: count, keys: count, size: self.head_size(hidden / count)? })
    }

    pub fn head_size(self, size: usize) -> Result<usize, Error> {
        self.within("head_dim", size, MAX_HEAD_SIZE)
    }

    /// Refuses the field unless it is absent or equal to `supported`.
    pub fn only<T: DeserializeOwned + PartialEq + Display>(self, field: &str, supported: T) -> Result<(), Error> {
        match self.get::<T>(field)? {
            Some(value) if value != supported => Err(self.unsupported(field, value, supported)),
            _ => Ok(()),
        }
    }

    pub fn within(self, field: &str, value: usize, max: usize) -> Result<usize, Error> {
        let valid = (1..=max).contains(&value);
        valid.then_some(value).ok_or_else(|| self.invalid(field, format_args!(" must be from 1 to {max}, not {value}")))
    }

    pub fn multiple(self, field: &str, value: usize, of: usize) -> Result<(), Error> {
        let valid = value.is_multiple_of(of);
        valid.then_some(()).ok_or_else(|| self.invalid(field, format_args!(" must be a multiple of {of}, not {value}")))
    }

    pub fn unsupported(self, field: &str, value: impl Display, supported: impl Display) -> Error {
        Error::Unsupported(format!("{FILE}: {} is {value}, and only {supported} is supported", self.path(field)))
    }

    /// The message is the field's name followed directly by `problem`, so start that with a space or a colon.
    pub fn invalid(self, field: &str, problem: impl Display) -> Error {
        Error::malformed(FILE, format!("{}{problem}", self.path(field)))
    }

    fn required<T: DeserializeOwned>(self, field: &str, default: Option<T>) -> Result<T, Error> {
        self.get(field)?.or(default).ok_or_else(|| self.invalid(field, " is missing"))
    }

    fn path(self, field: &str) -> String {
        self.parent.map_or_else(|| field.to_owned(), |parent| format!("{parent}.{field}"))
    }
}
