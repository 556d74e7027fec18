//! Rewrites a conversation whose order of roles would make a template fail or drop a message.
//!
//! Sample conversations decide once which rewrites a template needs. Every conversation then gets the same ones, and
//! an error from the template stays an error.

use super::Message;
use super::jinja::Jinja;
use super::probes::{probe, probe_text};
use crate::Role::{self, Bot, System, User};
use crate::TemplateKwargs;

pub struct Rewrite {
    /// The text shown to the user. It is `None` if the rewrite changes no message's position or role.
    pub description: Option<&'static str>,
    /// The sequences of roles that test whether a template needs this rewrite.
    probes: &'static [&'static [Role]],
    /// The second argument says whether a reply is being asked for.
    apply: fn(&mut Vec<Message>, bool),
}

/// The rewrites, in the order in which they are applied.
static REWRITES: [Rewrite; 8] = [
    Rewrite { description: None, probes: &[&[]], apply: fill_empty },
    Rewrite {
        description: Some("takes no system message, so the persona opens the first user turn"),
        probes: &[&[System, User], &[System, User, Bot, User]],
        apply: systems_as_user,
    },
    Rewrite {
        description: Some("takes one opening system message, so several are joined"),
        probes: &[&[System, System, User]],
        apply: join_opening_systems,
    },
    Rewrite {
        description: Some("takes a system message only at the start, so a later one joins the user's turn"),
        probes: &[&[User, Bot, System, User]],
        apply: later_systems_as_user,
    },
    Rewrite {
        description: Some("needs turns to alternate, so a speaker's consecutive messages are joined"),
        probes: &[&[User, User], &[User, Bot, Bot, User]],
        apply: join_repeats,
    },
    Rewrite {
        description: Some("needs the user to speak first, so an empty user turn comes before the bot's greeting"),
        probes: &[&[Bot, User], &[System, Bot, User]],
        apply: open_with_user,
    },
    Rewrite {
        description: Some("needs a message from the user, so a conversation with none begins with an empty one"),
        probes: &[&[Bot], &[System], &[System, Bot]],
        apply: include_user,
    },
    Rewrite {
        description: Some("keeps the persona only when the user speaks last, so an empty user turn follows otherwise"),
        probes: &[&[System, User, Bot]],
        apply: close_with_user,
    },
];

pub fn needed_by(jinja: &Jinja) -> Vec<&'static Rewrite> {
    let render = |messages: &[Message]| jinja.render(messages, true, &TemplateKwargs::new());
    // If the template fails on a lone user message, its failures on the other probes tell us nothing.
    if render(&probe(&[User])).is_err() {
        return Vec::new();
    }
    let keeps_all = |rewrites: &[&Rewrite], roles: &[Role]| {
        let text = render(&apply(rewrites, probe(roles), true));
        text.is_ok_and(|text| (0..roles.len()).all(|index| text.contains(&probe_text(index))))
    };
    let mut needed = Vec::new();
    for rewrite in &REWRITES {
        let with_it = [needed.as_slice(), &[rewrite]].concat();
        if rewrite.probes.iter().any(|roles| !keeps_all(&needed, roles) && keeps_all(&with_it, roles)) {
            needed = with_it;
        }
    }
    needed
}

pub fn apply(rewrites: &[&Rewrite], mut messages: Vec<Message>, asks_for_reply: bool) -> Vec<Message> {
    rewrites.iter().for_each(|rewrite| (rewrite.apply)(&mut messages, asks_for_reply));
    messages
}

fn empty_user_turn() -> Message {
    Message { role: User, content: String::new() }
}

fn fill_empty(messages: &mut Vec<Message>, _: bool) {
    if messages.is_empty() {
        messages.push(empty_user_turn());
    }
}

fn systems_as_user(messages: &mut Vec<Message>, _: bool) {
    as_user_from(0, messages);
}

fn join_opening_systems(messages: &mut Vec<Message>, _: bool) {
    let count = opening_systems(messages);
    join(messages, |index, _, _| index < count);
}

fn later_systems_as_user(messages: &mut Vec<Message>, _: bool) {
    as_user_from(opening_systems(messages), messages);
}

fn join_repeats(messages: &mut Vec<Message>, _: bool) {
    join(messages, |_, earlier, later| earlier == later);
}

fn open_with_user(messages: &mut Vec<Message>, _: bool) {
    let first = opening_systems(messages);
    if messages.get(first).is_some_and(|message| message.role == Bot) {
        messages.insert(first, empty_user_turn());
    }
}

fn include_user(messages: &mut Vec<Message>, _: bool) {
    if messages.iter().all(|message| message.role != User) {
        messages.insert(opening_systems(messages), empty_user_turn());
    }
}

fn close_with_user(messages: &mut Vec<Message>, asks_for_reply: bool) {
    if asks_for_reply && opening_systems(messages) > 0 && messages.last().is_some_and(|last| last.role != User) {
        messages.push(empty_user_turn());
    }
}

fn opening_systems(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == System).count()
}

/// Turns each system message from `start` on into a user message, and merges it with adjacent user messages.
fn as_user_from(start: usize, messages: &mut Vec<Message>) {
    let was_system: Vec<_> = messages.iter().enumerate().map(|(at, it)| at >= start && it.role == System).collect();
    messages.iter_mut().zip(&was_system).filter(|(_, was)| **was).for_each(|(message, _)| message.role = User);
    join(messages, |index, earlier, later| earlier == later && (was_system[index - 1] || was_system[index]));
}

/// Merges a message into the previous one wherever `joins(index, previous role, own role)` is true.
fn join(messages: &mut Vec<Message>, joins: impl Fn(usize, Role, Role) -> bool) {
    for (index, message) in std::mem::take(messages).into_iter().enumerate() {
        match messages.last_mut().filter(|last| joins(index, last.role, message.role)) {
            Some(last) if last.content.is_empty() => last.content = message.content,
            Some(last) => last.content.extend(["\n\n", &message.content]),
            None => messages.push(message),
        }
    }
}
