//! MiniJinja, set up as `transformers` sets up Jinja.

use std::fmt::Write;
use std::sync::{Arc, LazyLock, OnceLock};

use minijinja::machinery::{self, CompiledTemplate, Instruction, TemplateConfig};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use regex::Regex;

use super::probes::{probe, probe_text};
use super::{Message, filters, python};
use crate::{Role, TemplateKwargs};

/// The limit on one rendering's work, far above what a real template needs for the longest input. A unit pays for one
/// instruction, or for 64 bytes written or read. Walking a nested value is free, so there is a time limit too.
const FUEL: u64 = 1_500_000;
/// The output is limited to twice the messages' size, plus `OWN_BYTES`, plus `OWN_BYTES_PER_MESSAGE` for each.
const OWN_BYTES: usize = 64 << 10;
const OWN_BYTES_PER_MESSAGE: usize = 1024;
/// The name of the function behind the `%` operator. It is not an identifier, so no template can shadow it.
const PERCENT: &str = "%";

/// `{% generation %}` only marks the text to train on. Like `with`, it opens a scope.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("it is a valid pattern"));

pub struct Jinja {
    source: String,
    environment: Environment<'static>,
    takes_parts: OnceLock<bool>,
}

impl Jinja {
    pub fn new<'a>(source: &str, special_tokens: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(python::call_method);
        filters::add_to(&mut environment);
        environment.remove_global("debug");
        environment.add_function(PERCENT, python::percent);
        environment
            .add_function("cycler", |items: minijinja::value::Rest<Value>| minijinja_contrib::globals::cycler(items.0));
        environment.add_function("joiner", minijinja_contrib::globals::joiner);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(python::invalid(message)));
        environment.add_function("strftime_now", |format: String| -> Result<String, Error> {
            let mut now = String::new();
            write!(now, "{}", chrono::Utc::now().format(&format))?;
            Ok(now)
        });
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        // Templates enable thinking by default, and a short reply would then be nothing but unfinished reasoning.
        environment.add_global("enable_thinking", false);
        special_tokens.for_each(|(name, spelling)| environment.add_global(name.to_owned(), spelling.to_owned()));

        // Jinja reads every kind of line end as a newline.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        Self {
            source: GENERATION_TAG.replace_all(&source, "${1}with${2}").into_owned(),
            environment,
            takes_parts: OnceLock::new(),
        }
    }

    pub fn render(
        &self,
        messages: &[Message],
        asks_for_reply: bool,
        kwargs: &TemplateKwargs,
    ) -> Result<String, String> {
        self.render_as(self.takes_parts(), messages, asks_for_reply, kwargs)
    }

    /// Whether a message's content must be a list of parts, as in some templates of models that also read images.
    fn takes_parts(&self) -> bool {
        let render = |as_parts| self.render_as(as_parts, &probe(&[Role::User]), true, &TemplateKwargs::new());
        // A template that only prints the list shows the names of its fields too.
        let is_read =
            |text: String| text.contains(&probe_text(0)) && !text.contains("'text'") && !text.contains("\"text\"");
        *self.takes_parts.get_or_init(|| {
            !render(false).is_ok_and(|text| text.contains(&probe_text(0))) && render(true).is_ok_and(is_read)
        })
    }

    fn render_as(
        &self,
        as_parts: bool,
        messages: &[Message],
        asks_for_reply: bool,
        kwargs: &TemplateKwargs,
    ) -> Result<String, String> {
        let listed =
            if as_parts { Value::from_iter(messages.iter().map(in_parts)) } else { Value::from(Serde(messages)) };
        let given = kwargs.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let ours = [("messages", listed), ("add_generation_prompt", asks_for_reply.into())];
        let limit =
            OWN_BYTES + messages.iter().map(|message| 2 * message.content.len() + OWN_BYTES_PER_MESSAGE).sum::<usize>();
        match self.evaluate(Value::from_pairs(given.chain(ours))) {
            Ok(text) if text.len() <= limit => Ok(text),
            Ok(text) => Err(format!("it wrote {} bytes, and the limit for these messages is {limit}", text.len())),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(format!("it ran past its limit of {FUEL} steps")),
            Err(error) => Err(error.to_string()),
        }
    }

    /// MiniJinja's `%` takes only numbers, so each use of it is compiled to a call that also formats strings.
    fn evaluate(&self, variables: Value) -> Result<String, Error> {
        let config = TemplateConfig {
            syntax_config: SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?,
            default_auto_escape: Arc::new(|_| AutoEscape::None),
        };
        let mut template = CompiledTemplate::new("chat_template", &self.source, &config)?;
        for index in 0.. {
            match template.instructions.get_mut(index) {
                Some(instruction @ Instruction::Rem) => *instruction = Instruction::CallFunction(PERCENT, Some(2)),
                Some(_) => {}
                None => break,
            }
        }
        let mut text = String::new();
        let (instructions, mut output) = (&template.instructions, machinery::make_string_output(&mut text));
        machinery::eval(&self.environment, instructions, variables, &template.blocks, &mut output, AutoEscape::None)?;
        drop(output);
        Ok(text)
    }
}

fn in_parts(message: &Message) -> Value {
    let mut fields = serde_json::json!(message);
    fields["content"] = serde_json::json!([{"type": "text", "text": message.content}]);
    Value::from(Serde(fields))
}
