use gauntlet_proto::v1::{ApiKey, AuditEntry};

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
