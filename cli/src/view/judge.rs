//! Shows how well a judge agrees with people.

use gauntlet_proto::v1::JudgeCheck;
use gauntlet_stats::Z_95;

use super::table;
use super::units::{counted, percent};

fn agreement(check: &JudgeCheck) -> String {
    format!("{} ± {:.1}", percent(check.agreement), Z_95 * check.standard_error * 100.0)
}

/// A table of judges that were checked on the same pairs, with two baselines: "longer wins" and chance.
pub fn comparison(checks: &[&JudgeCheck]) -> String {
    let judges = checks.iter().map(|it| [it.judge.clone(), agreement(it), percent(it.picks_longer)]);
    let plain = [
        ["Longer wins".into(), percent(checks[0].longer_wins), percent(1.0)],
        ["Chance".into(), percent(checks[0].chance), percent(0.5)],
    ];
    let rows = table(["Judge", "Agrees with people (95%)", ">Picks the longer"], judges.chain(plain));
    format!("{rows}\n\nPeople picked the longer reply in {} of their votes.", percent(checks[0].longer_wins))
}

pub fn check(check: &JudgeCheck) -> String {
    let (votes, unreadable) = (counted(check.num_votes, "vote"), check.num_unreadable);
    let [pairs, tied] = [check.num_pairs, check.num_ties].map(|count| counted(count.into(), "pair"));
    let verdict = match check.validated {
        true => "It is validated: it clearly beats both.",
        false => "It is unvalidated: it must clearly beat both, over at least 30 pairs.",
    };
    format!(
        "{}\n{votes} for one reply or the other, on {pairs}. \
         The judge tied {tied}, and gave no verdict on {unreadable}.\n{verdict}",
        comparison(&[check])
    )
}

pub fn with_votes(check: &JudgeCheck) -> String {
    format!(
        "On this platform's latest votes, by {}, the judge agrees with {}.",
        counted(check.num_voters.into(), "voter"),
        agreement(check)
    )
}

pub fn summary(name: &str, check: Option<&JudgeCheck>) -> String {
    let Some(check) = check else {
        return format!("Judge: {name}, unvalidated: `gauntlet judge-check` has not compared it with people.");
    };
    format!(
        "Judge: {name}, {}: it agrees with {} of people's votes{} (longer wins: {}, chance: {}).",
        if check.validated { "validated" } else { "unvalidated" },
        agreement(check),
        match check.num_voters {
            0 if check.held_out => " held out from its training".into(),
            0 => String::new(),
            voters => format!(" on this platform, by {}", counted(voters.into(), "voter")),
        },
        percent(check.longer_wins),
        percent(check.chance)
    )
}
