//! How far a judge can be trusted.

use gauntlet_proto::v1::JudgeCheck;
use gauntlet_stats::Z_95;

use super::table;
use super::units::{counted, percent};

fn agreement(check: &JudgeCheck) -> String {
    format!("{} ± {:.1}", percent(check.agreement), Z_95 * check.standard_error * 100.0)
}

pub fn check(check: &JudgeCheck) -> String {
    let rows = [
        [check.judge.clone(), agreement(check)],
        ["Longer wins".into(), percent(check.longer_wins)],
        ["Chance".into(), percent(check.chance)],
    ];
    let (votes, unreadable) = (counted(check.num_votes, "vote"), check.num_unreadable);
    let [pairs, tied] = [check.num_pairs, check.num_ties].map(|count| counted(count.into(), "pair"));
    let verdict = match check.validated {
        true => "It is validated: it clearly beats both.",
        false => "It is unvalidated: it must clearly beat both, over at least 30 pairs.",
    };
    format!(
        "{}\n\n{votes} for one reply or the other, on {pairs}. \
         The judge tied {tied}, and gave no verdict on {unreadable}.\n{verdict}",
        table(["Judge", "Agrees with people (95%)"], rows)
    )
}

pub fn summary(name: &str, check: Option<&JudgeCheck>) -> String {
    let Some(check) = check else {
        return format!("Judge: {name}, unvalidated: `gauntlet judge-check` has not compared it with people.");
    };
    format!(
        "Judge: {name}, {}: it agrees with {} of people's votes (longer wins: {}, chance: {}).",
        if check.validated { "validated" } else { "unvalidated" },
        agreement(check),
        percent(check.longer_wins),
        percent(check.chance)
    )
}
