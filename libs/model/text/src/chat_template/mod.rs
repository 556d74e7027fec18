//! A model's own Jinja chat template, rendered as `transformers` does.

mod deadline;
mod filters;
mod jinja;
mod json;
mod probes;
mod python;
mod rewrites;

use std::sync::{Arc, OnceLock};

pub use deadline::template_is_overdue;
use serde::Serialize;

use self::deadline::within_limit;
use self::jinja::Jinja;
use self::probes::probe_text;
use self::rewrites::Rewrite;
use crate::{Error, Role, TemplateKwargs, Window};

/// The shortest plain text that may serve as an end-of-turn marker. A shorter one, such as a bracket, would also cut
/// replies off in the middle.
const MIN_END_OF_TURN_CHARS: usize = 4;

pub struct ChatTemplate {
    jinja: Arc<Jinja>,
    /// Computed on first use, since merely loading a model must not run its untrusted template.
    format: OnceLock<Result<Format, String>>,
}

/// What we learn about a template by rendering sample conversations.
struct Format {
    rewrites: Vec<&'static Rewrite>,
    /// What follows a reply when it is the last message, and when a user's message comes next.
    after_reply: [String; 2],
}

#[derive(Clone, Serialize)]
struct Message {
    #[serde(serialize_with = "role_name")]
    role: Role,
    content: String,
}

fn role_name<S: serde::Serializer>(role: &Role, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(match role {
        Role::System => "system",
        Role::User => "user",
        Role::Bot => "assistant",
    })
}

impl ChatTemplate {
    /// `special_tokens` are variables such as `bos_token`, with their spellings.
    pub fn new<'a>(source: &str, special_tokens: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        Self { jinja: Arc::new(Jinja::new(source, special_tokens)), format: OnceLock::new() }
    }

    pub fn render(&self, window: &Window<'_>, kwargs: &TemplateKwargs) -> Result<String, Error> {
        let system: Vec<_> =
            [window.memory, window.prompt.unwrap_or_default()].into_iter().filter(|text| !text.is_empty()).collect();
        let system = (!system.is_empty()).then(|| Message { role: Role::System, content: system.join("\n\n") });
        let turns = window.turns.iter().copied().chain(window.reply.map(|reply| (Role::Bot, reply)));
        let turns = turns.map(|(role, message)| Message { role, content: message.to_owned() });
        let asks_for_reply = window.reply.is_none();
        let messages =
            rewrites::apply(&self.format()?.rewrites, system.into_iter().chain(turns).collect(), asks_for_reply);
        let (jinja, kwargs) = (self.jinja.clone(), kwargs.clone());
        within_limit(move || jinja.render(&messages, asks_for_reply, &kwargs)).flatten().map_err(Error::ChatTemplate)
    }

    /// Describes each rewrite that is applied to conversations to suit the template.
    pub fn rewrites(&self) -> Result<Vec<&'static str>, Error> {
        Ok(self.format()?.rewrites.iter().filter_map(|rewrite| rewrite.description).collect())
    }

    /// Returns the markers that end a reply. `leading_token` finds the added token that a text begins with.
    pub fn end_of_turn(&self, leading_token: impl Fn(&str) -> Option<String>) -> Result<Vec<String>, Error> {
        let after_reply @ [closing, next_turn] = &self.format()?.after_reply;
        let mut ends: Vec<_> = after_reply.iter().filter_map(|text| leading_token(text.trim_start())).collect();
        if ends.is_empty() {
            // If the template puts nothing after a reply, the header of the next user turn marks its end.
            let text = closing.split_whitespace().next().unwrap_or(next_turn.trim_end());
            ends.extend((text.trim().chars().count() >= MIN_END_OF_TURN_CHARS).then(|| text.to_owned()));
        }
        ends.dedup();
        Ok(ends)
    }

    fn format(&self) -> Result<&Format, Error> {
        let probe = || {
            let jinja = self.jinja.clone();
            within_limit(move || Format::probe(&jinja))
        };
        self.format.get_or_init(probe).as_ref().map_err(|problem| Error::ChatTemplate(problem.clone()))
    }
}

impl Format {
    fn probe(jinja: &Jinja) -> Self {
        use Role::{Bot, User};
        let rewrites = rewrites::needed_by(jinja);
        let after_reply = [&[User, Bot][..], &[User, Bot, User]].map(|roles| {
            let text = jinja.render(&probes::probe(roles), false, &TemplateKwargs::new()).unwrap_or_default();
            let after = text.split_once(&probe_text(1)).map_or("", |(_, after)| after);
            after.split(&probe_text(2)).next().unwrap_or_default().to_owned()
        });
        Self { rewrites, after_reply }
    }
}
