//! The judge's latest opinions of people's battles, which give its agreement with them, and the combined board.

use std::collections::HashMap;

use gauntlet_proto::v1::JudgeCheck;
use gauntlet_stats::{Agreement, Judged, Prediction, Tally, Vote, Voter, Winner};
use sea_orm::DbErr;

use crate::store::{Opinion, Store, Voids, timestamp, winner};

const LATEST: i64 = 20_000;

struct Unvoted {
    sides: [String; 2],
    judged: Winner,
    shown_to: Option<Voter>,
}

#[derive(Default)]
pub struct Opinions {
    /// Counts the readings by this copy of the service.
    pub version: u64,
    /// Absent until the judge has decided a battle in which a voter preferred one reply.
    pub check: Option<JudgeCheck>,
    agreement: Agreement,
    /// The key is the vote's sequence number.
    of_votes: HashMap<i64, Winner>,
    unvoted: Vec<Unvoted>,
}

impl Opinions {
    pub async fn read(store: &Store, judge: &str, voids: &Voids, version: u64) -> Result<Self, DbErr> {
        let (mut opinions, mut by_voter) = (Self { version, ..Self::default() }, HashMap::<_, Vec<_>>::new());
        let mut latest = 0;
        for row in store.latest_opinions(judge, LATEST).await? {
            let counts = row.vote_left_out != Some(true) && !voids.cover(&row.voter_key, &row.voter_user);
            let (Some(judged), Some(longer), true) = (winner(row.outcome), winner(row.longer), counts) else {
                continue;
            };
            let (Opinion { left_id, right_id, vote_sequence, vote_outcome, .. }, voter) =
                (&row, Voter::named(&row.voter));
            let Some((sequence, person)) = vote_sequence.zip(vote_outcome.and_then(winner)) else {
                opinions.unvoted.push(Unvoted { sides: [left_id.clone(), right_id.clone()], judged, shown_to: voter });
                continue;
            };
            opinions.of_votes.insert(sequence, judged);
            if person != Winner::Tie {
                // A vote with no voter stands alone.
                by_voter.entry(voter.ok_or(sequence)).or_default().push(Judged { person, judge: judged, longer });
                latest = latest.max(row.voted_at.unwrap_or_default());
            }
        }
        opinions.agreement = Agreement::of_voters(by_voter.values());
        let figures = JudgeCheck { time: Some(timestamp(latest)), ..figures(judge, by_voter.values()) };
        Ok(Self { check: (!by_voter.is_empty()).then_some(figures), ..opinions })
    }

    /// Whether the judge agrees with people well enough for the combined board.
    pub fn can_predict(&self) -> bool {
        self.agreement.beats_chance()
    }

    pub fn of_vote(&self, sequence: i64) -> Option<Winner> {
        self.of_votes.get(&sequence).copied()
    }

    /// Entries are numbered as in `tally`.
    pub fn prediction(&self, tally: &Tally) -> Prediction {
        let vote = |Unvoted { sides: [left, right], judged, shown_to }: &Unvoted| {
            let (left, right) = (tally.entry(left)? as u32, tally.entry(right)? as u32);
            Some(Vote { left, right, winner: *judged, style: Default::default(), voter: *shown_to })
        };
        Prediction {
            agreement: self.agreement.of_judge().share,
            unvoted: self.unvoted.iter().filter_map(vote).collect(),
        }
    }
}

/// A judge's agreement with some voters, each of whom counts once.
pub fn figures<'a>(judge: &str, voters: impl Iterator<Item = &'a Vec<Judged>> + Clone) -> JudgeCheck {
    let (agreement, votes) = (Agreement::of_voters(voters.clone()), voters.flatten());
    JudgeCheck {
        judge: judge.into(),
        num_pairs: votes.clone().count() as u32,
        num_votes: votes.clone().count() as u64,
        num_voters: agreement.pairs,
        num_ties: votes.filter(|vote| vote.judge == Winner::Tie).count() as u32,
        ..gauntlet_datafiles::pairs::figures(&agreement)
    }
}
