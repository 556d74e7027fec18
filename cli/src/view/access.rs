use gauntlet_proto::v1::{ApiKey, AuditEntry, VoterSummary};

use super::units::time;
use super::{or_dash, table};

pub fn keys(keys: &[ApiKey]) -> String {
    if keys.is_empty() {
        return "No key has been made. Make one with `gauntlet keys create NAME --role admin`.".into();
    }
    let row = |key: &ApiKey| {
        [key.id.clone(), key.name.clone(), key.role().to_string(), time(key.create_time), time(key.revoke_time)]
    };
    table(["Id", "Name", "Role", "Made", "Revoked"], keys.iter().map(row))
}

pub fn audit(entries: &[AuditEntry]) -> String {
    let cell = |text: &str| or_dash(Some(text).filter(|text| !text.is_empty()), |text| text.replace('\n', " "));
    let row = |entry: &AuditEntry| {
        [&time(entry.time), &entry.caller, &entry.key_id, &entry.method, &entry.subject, &entry.outcome]
            .map(|text| cell(text))
    };
    table(["Time", "Caller", "Key", "Asked for", "Of", "Outcome"], entries.iter().map(row))
}

pub fn voters(voters: &[VoterSummary]) -> String {
    if voters.is_empty() {
        return "There are no such voters. A vote has one if it came with a key or a user.".into();
    }
    let row = |it: &VoterSummary| {
        let [key, user] = [&it.key_name, &it.user]
            .map(|name| if name.is_empty() { "-".into() } else { name.escape_debug().to_string() });
        [
            key,
            user,
            it.num_votes.to_string(),
            it.num_own.to_string(),
            time(it.last_vote_time),
            if it.voided { "void" } else { "" }.into(),
        ]
    };
    table(["Key", "User", ">Votes", ">On their own entries", "Latest", ""], voters.iter().map(row))
}
