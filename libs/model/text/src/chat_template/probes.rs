//! Sample conversations that show what a template does with each message.

use super::Message;
use crate::Role;

pub fn probe(roles: &[Role]) -> Vec<Message> {
    roles.iter().enumerate().map(|(index, &role)| Message { role, content: probe_text(index) }).collect()
}

/// A marker to search for in the output. It is all digits, so it survives trimming and changes of case.
pub fn probe_text(index: usize) -> String {
    format!("80417{index}52963")
}
