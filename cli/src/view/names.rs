use gauntlet_proto::v1::{NameChange, StableName};

use super::table;
use super::units::time;

pub fn summary(StableName { id, champion, previous, .. }: &StableName) -> String {
    match previous.as_str() {
        "" => format!("{id} points to {champion}"),
        previous => format!("{id} points to {champion}, and would roll back to {previous}"),
    }
}

pub fn details(name: &StableName) -> String {
    let row = |change: &NameChange| [time(change.time), change.champion.clone(), change.cause.clone()];
    format!("{}\n\n{}", summary(name), table(["Time", "Champion", "Cause"], name.history.iter().map(row)))
}

pub fn list(names: &[StableName]) -> String {
    if names.is_empty() {
        return "There are no names. Make one with `gauntlet promote ID --as NAME`.".into();
    }
    let or = |text: &str, otherwise: &str| if text.is_empty() { otherwise.to_owned() } else { text.to_owned() };
    let row = |it: &StableName| [it.id.clone(), it.champion.clone(), or(&it.previous, "-"), or(&it.owner, "admins")];
    table(["Name", "Champion", "Rolls back to", "Owner"], names.iter().map(row))
}
