//! Five templates with placeholders, for models that were tuned on a format of their own.

use serde_json::Value;

use crate::{Error, Role, Tokenizer, Window};

const MAX_TEMPLATE_BYTES: usize = 16 << 10;
const CONTENTS: [&str; 3] = ["{memory}", "{prompt}", "{message}"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Formatter {
    pub memory_template: String,
    pub prompt_template: String,
    pub bot_template: String,
    pub user_template: String,
    pub response_template: String,
    pub truncate_by_message: bool,
}

impl Default for Formatter {
    fn default() -> Self {
        Self {
            memory_template: "{bot_name}'s Persona: {memory}\n####\n".into(),
            prompt_template: "{prompt}\n<START>\n".into(),
            bot_template: "{bot_name}: {message}\n".into(),
            user_template: "{user_name}: {message}\n".into(),
            response_template: "{bot_name}:".into(),
            truncate_by_message: true,
        }
    }
}

impl Formatter {
    /// Lists each template's name, its text, and the placeholder for its content.
    pub fn templates(&self) -> [(&'static str, &String, Option<&'static str>); 5] {
        [
            ("memory_template", &self.memory_template, Some("{memory}")),
            ("prompt_template", &self.prompt_template, Some("{prompt}")),
            ("bot_template", &self.bot_template, Some("{message}")),
            ("user_template", &self.user_template, Some("{message}")),
            ("response_template", &self.response_template, None),
        ]
    }

    /// Reports each template that is too long, has an unknown placeholder, or repeats its content too often. Braces
    /// around anything but a name are plain text.
    pub fn errors(&self) -> impl Iterator<Item = Error> {
        self.templates().into_iter().filter_map(|(template, text, content)| {
            let refuse = |problem| Some(Error::Formatter { template, problem });
            if text.len() > MAX_TEMPLATE_BYTES {
                return refuse(format!("it has {} bytes, and the limit is {MAX_TEMPLATE_BYTES}", text.len()));
            }
            let allowed: Vec<_> = content.into_iter().chain(["{bot_name}", "{user_name}"]).collect();
            if let Some(unknown) = pieces(text).find(|piece| is_placeholder(piece) && !allowed.contains(piece)) {
                return refuse(format!("{unknown} is not one of its placeholders, which are {}", allowed.join(", ")));
            }
            if let Some(repeated) = content.filter(|content| text.matches(content).count() > 4) {
                return refuse(format!("{repeated} may appear at most 4 times"));
            }
            None
        })
    }

    /// Fills the placeholders in one pass, so that a `{memory}` in someone's message stays as it is.
    pub(crate) fn render(&self, window: &Window<'_>) -> String {
        let mut text = String::new();
        let mut fill = |template: &str, content: &str| {
            text.extend(pieces(template).map(|piece| match piece {
                "{bot_name}" => window.bot_name,
                "{user_name}" => window.user_name,
                _ if CONTENTS.contains(&piece) => content,
                _ => piece,
            }));
        };
        fill(&self.memory_template, window.memory);
        if let Some(prompt) = window.prompt {
            fill(&self.prompt_template, prompt);
        }
        for &(role, message) in &window.turns {
            let template = match role {
                Role::System if message.is_empty() => continue,
                Role::System => &self.prompt_template,
                Role::User => &self.user_template,
                Role::Bot => &self.bot_template,
            };
            fill(template, message);
        }
        fill(&self.response_template, "");
        text
    }

    /// Returns a chat template that renders OpenAI's messages as this formatter does. Its own text is written only in
    /// string literals, so none of it can act as Jinja. `gap` follows the tokenizer's opening token.
    pub fn as_chat_template(&self, tokenizer: &Tokenizer, gap: &str) -> Result<String, Error> {
        let literal = |text: &str| Value::from(text).to_string();
        let expression = |template: &str, content: &str| {
            let terms = pieces(template).filter(|piece| !piece.is_empty()).map(|piece| match piece {
                "{bot_name}" => "chat.bot_name".into(),
                "{user_name}" => "chat.user_name".into(),
                _ if CONTENTS.contains(&piece) => content.into(),
                _ => literal(piece),
            });
            String::from_iter(terms.map(|term| format!("{{{{- {term} -}}}}")))
        };
        let opening = String::from_iter(
            tokenizer.opening().iter().map(|&it| tokenizer.spell(it)).collect::<Result<Vec<_>, _>>()?,
        );
        // That file is a format string, so each of its own braces is doubled.
        Ok(format!(
            include_str!("formatter.jinja"),
            opening = literal(&if self.memory_template.starts_with(&opening) { String::new() } else { opening + gap }),
            memory = expression(&self.memory_template, r#"chat.memory | join("\n\n")"#),
            prompt = expression(&self.prompt_template, r#"prompt | default("")"#),
            system = expression(&self.prompt_template, "message.content"),
            user = expression(&self.user_template, "message.content"),
            bot = expression(&self.bot_template, "message.content"),
            response = expression(&self.response_template, ""),
        ))
    }
}

/// Splits before each `{` and after each `}`.
fn pieces(template: &str) -> impl Iterator<Item = &str> {
    template.split_inclusive('}').flat_map(|piece| {
        let (text, braced) = piece.split_at(piece.rfind('{').unwrap_or(0));
        [text, braced]
    })
}

fn is_placeholder(piece: &str) -> bool {
    let name = piece.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    name.is_some_and(|name| {
        !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '_')
    })
}
