//! A model's own Jinja chat template, rendered as `transformers` does.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, context};
use serde::Serialize;

use crate::{Error, Window};

const NAME: &str = "chat_template";
/// Template instructions for one rendering: far above a real template's on the longest input.
const FUEL: u64 = 5_000_000;

pub struct ChatTemplate(Environment<'static>);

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
        for name in ["bos_token", "eos_token", "unk_token", "pad_token"] {
            if let Some(spelling) = special_token(name) {
                environment.add_global(name, spelling.to_owned());
            }
        }
        environment.add_template_owned(NAME, source).map_err(|error| error.to_string())?;
        Ok(Self(environment))
    }

    pub fn render(&self, window: &Window<'_>) -> Result<String, Error> {
        let system: Vec<_> =
            [window.memory, window.prompt.unwrap_or_default()].into_iter().filter(|text| !text.is_empty()).collect();
        let system = (!system.is_empty()).then(|| Message { role: "system", content: system.join("\n\n") });
        let turns = window.turns.iter().map(|&(from_bot, message)| Message {
            role: if from_bot { "assistant" } else { "user" },
            content: message.to_owned(),
        });
        let messages: Vec<_> = system.into_iter().chain(turns).collect();
        // Many templates refuse a system message, or turns that do not alternate starting with the user.
        self.render_messages(&messages)
            .or_else(|_| self.render_messages(&alternating(messages)))
            .map_err(|error| Error::ChatTemplate(error.to_string()))
    }

    fn render_messages(&self, messages: &[Message]) -> Result<String, minijinja::Error> {
        self.0.get_template(NAME)?.render(context!(messages => Serde(messages), add_generation_prompt => true))
    }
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
