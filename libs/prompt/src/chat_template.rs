//! A model's own Jinja chat template, rendered as `transformers` does.

use std::fmt::Write;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, Value};
use minijinja::{Environment, ErrorKind, context};
use serde::Serialize;

use crate::deadline::within_limit;
use crate::{Error, Role, Window};

const NAME: &str = "chat_template";
/// One rendering's work, far above a real template's on the longest input. A unit pays for one instruction, or
/// for 64 bytes made or read. It does not pay for walking a nested value, so there is a limit on time too.
const FUEL: u64 = 1_500_000;
/// A rendering may hold its messages twice, this much of its own, and so much more for each message.
const OWN_BYTES: usize = 64 << 10;
const OWN_BYTES_PER_MESSAGE: usize = 1024;

pub struct ChatTemplate(Arc<Environment<'static>>);

#[derive(Clone, Serialize)]
struct Message {
    role: &'static str,
    content: String,
}

impl ChatTemplate {
    /// `special_token` spells a token such as `bos_token`.
    pub fn new<'a>(source: String, special_token: impl Fn(&str) -> Option<&'a str>) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| -> Result<String, minijinja::Error> {
            let mut now = String::new();
            write!(now, "{}", chrono::Utc::now().format(&format))?;
            Ok(now)
        });
        environment.add_filter("tojson", to_json);
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        for name in ["bos_token", "eos_token", "unk_token", "pad_token"] {
            if let Some(spelling) = special_token(name) {
                environment.add_global(name, spelling.to_owned());
            }
        }
        environment.add_template_owned(NAME, without_generation_marks(source)).map_err(|error| error.to_string())?;
        Ok(Self(Arc::new(environment)))
    }

    pub fn render(&self, window: &Window<'_>) -> Result<String, Error> {
        let system: Vec<_> =
            [window.memory, window.prompt.unwrap_or_default()].into_iter().filter(|text| !text.is_empty()).collect();
        let system = (!system.is_empty()).then(|| Message { role: "system", content: system.join("\n\n") });
        let turns = window.turns.iter().copied().chain(window.reply.map(|reply| (Role::Bot, reply)));
        let turns = turns.map(|(role, message)| Message {
            role: match role {
                Role::System => "system",
                Role::User => "user",
                Role::Bot => "assistant",
            },
            content: message.to_owned(),
        });
        let messages: Vec<_> = system.into_iter().chain(turns).collect();
        let limit =
            OWN_BYTES + messages.iter().map(|message| 2 * message.content.len() + OWN_BYTES_PER_MESSAGE).sum::<usize>();
        let (environment, add_generation_prompt) = (self.0.clone(), window.reply.is_none());
        let render = move |messages: &[Message]| {
            environment.get_template(NAME)?.render(context!(messages => Serde(messages), add_generation_prompt))
        };
        let spent = |error: &minijinja::Error| error.kind() == ErrorKind::OutOfFuel;
        let explained = move || match render(&messages).or_else(|error| {
            // Many templates refuse a system message, or turns that do not alternate starting with the user.
            if spent(&error) { Err(error) } else { render(&alternating(messages)) }
        }) {
            Ok(text) if text.len() <= limit => Ok(text),
            Ok(text) => Err(format!("it wrote {} bytes, and the limit for these messages is {limit}", text.len())),
            Err(error) if spent(&error) => Err(format!("it ran past its limit of {FUEL} steps")),
            Err(error) => Err(error.to_string()),
        };
        within_limit(explained).flatten().map_err(Error::ChatTemplate)
    }
}

/// Unlike Jinja's own filter, it escapes nothing for HTML.
fn to_json(value: Value, options: Kwargs) -> Result<Value, minijinja::Error> {
    let json = minijinja::filters::tojson(&value, None, options)?.to_string();
    let escapes = [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];
    let unescaped = |part: &str| escapes.iter().fold(part.to_owned(), |part, (from, to)| part.replace(from, to));
    Ok(json.split("\\\\").map(unescaped).collect::<Vec<_>>().join("\\\\").into())
}

/// `{% generation %}` only marks the text to train on, and is no part of Jinja.
fn without_generation_marks(mut source: String) -> String {
    for (mark, block) in [("generation", "with"), ("endgeneration", "endwith")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {mark} {close}"), &format!("{open} {block} {close}"));
        }
    }
    source
}

/// The same text as turns that alternate and begin with the user's.
fn alternating(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = vec![Message { role: "user", content: String::new() }];
    for Message { role, content } in messages {
        let role = if role == "system" { "user" } else { role };
        match turns.last_mut() {
            Some(last) if last.role == role && last.content.is_empty() => last.content = content,
            Some(last) if last.role == role => last.content.extend(["\n\n", &content]),
            _ => turns.push(Message { role, content }),
        }
    }
    turns
}
