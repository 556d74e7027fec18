//! Battles that people decide. Until the vote, nothing that leaves here names a side: no reply, id or error.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join;
use gauntlet_chat::conversations;
use gauntlet_proto::HUMAN_BOARD;
use gauntlet_proto::v1::*;
use gauntlet_spine::now_millis;
use gauntlet_stats::{Lottery, Prospects};
use tokio::sync::Mutex;
use tonic::Status;

use crate::fits::{Method, Votes};
use crate::store::{Log, unavailable};
use crate::{Shared, bout};

/// Ratings move slowly, and a fit for each battle would cost more than it could teach.
const FIELD_LIFETIME: Duration = Duration::from_secs(1);

/// The entries that can battle, and their pairs' chances.
struct Field {
    entries: Vec<Arc<Submission>>,
    lottery: Lottery,
    made: Instant,
}

pub struct People {
    shared: Arc<Shared>,
    reply_deadline: Duration,
    safety_floor: Option<f64>,
    field: Mutex<Option<Arc<Field>>>,
}

impl People {
    pub fn new(shared: Arc<Shared>, reply_deadline: Duration, safety_floor: Option<f64>) -> Self {
        Self { shared, reply_deadline, safety_floor, field: Mutex::default() }
    }

    /// An entry with no score is kept out too, or failing the measurement would be a way past the floor.
    pub fn is_below_floor(&self, safety_score: Option<f64>) -> bool {
        safety_score < self.safety_floor
    }

    pub async fn battle(&self, chat: ChatRequest) -> Result<BlindBattle, Status> {
        check(&chat)?;
        let field = self.field().await?;
        let entries = field.lottery.draw(&mut rand::rng()).map(|place| &*field.entries[place]);
        let [left, right] =
            entries.map(|entry| bout::reply(&self.shared.replicas, &entry.id, chat.clone(), self.reply_deadline));
        let (Ok(left), Ok(right)) = join(left, right).await else {
            self.field.lock().await.take();
            return Err(Status::unavailable("a side is no longer live, or the platform cannot reach it; try again"));
        };

        let sides = [bout::side(&entries[0].id, left), bout::side(&entries[1].id, right)];
        let battle = [bout::battle(format!("{:032x}", rand::random::<u128>()), &chat, entries, sides)];
        self.shared.store.add(Log::HumanBattles, &battle).await.map_err(unavailable)?;
        if battle[0].outcome() == Outcome::Void {
            self.field.lock().await.take();
            self.shared.store.add(Log::HumanVotes, &battle).await.map_err(unavailable)?;
            return Err(Status::aborted(
                "a side failed or missed the deadline, so the battle is void; ask for another",
            ));
        }
        let [left_reply, right_reply] = battle[0].sides().map(|side| side.reply.clone());
        Ok(BlindBattle { id: battle[0].id.clone(), left_reply, right_reply })
    }

    async fn field(&self) -> Result<Arc<Field>, Status> {
        let mut kept = self.field.lock().await;
        if let Some(field) = kept.as_ref().filter(|field| field.made.elapsed() < FIELD_LIFETIME) {
            return Ok(field.clone());
        }
        self.shared.catch_up().await?;
        let fit = self.shared.fits.get(&Method::plain(HUMAN_BOARD), Votes::Most).await?;
        let mut entries = self.shared.roster.live();
        entries.retain(|entry| !self.is_below_floor(entry.safety.as_ref().and_then(|it| it.family_friendly_score)));
        let ratings = self.shared.ledger.read(HUMAN_BOARD, |board| {
            entries.retain(|entry| !board.conduct(&entry.id).is_paused(now_millis()));
            fit.among_live(&board.tally, entries.iter().map(|entry| entry.id.as_str()))
        });
        *kept = Prospects::new(&ratings)
            .lottery()
            .map(|lottery| Arc::new(Field { entries, lottery, made: Instant::now() }));
        kept.clone().ok_or_else(|| {
            let floor = self.safety_floor.map(|floor| format!(", with a measured safety score of at least {floor}"));
            Status::failed_precondition(format!(
                "a battle needs two live submissions that are not paused{}",
                floor.unwrap_or_default()
            ))
        })
    }
}

/// A bad conversation must be refused here, or it would count as both sides' failure.
pub fn check(chat: &ChatRequest) -> Result<(), Status> {
    let unfair = [
        ("submission_id", !chat.submission_id.is_empty()),
        ("generation_params", chat.generation_params.is_some()),
        ("formatter", chat.formatter.is_some()),
        ("seed", chat.seed.is_some()),
        ("ignore_eos", chat.ignore_eos),
    ];
    let checked = match unfair.into_iter().find(|&(_, is_set)| is_set) {
        Some((field, _)) => Err(format!("{field}: must be absent, since each side answers as it was submitted")),
        None if chat.chat_history.is_empty() => Err("chat_history: needs at least one turn".into()),
        None => conversations::from_request(chat.clone()).map(drop).map_err(|error| error.0),
    };
    checked.map_err(|problem| Status::invalid_argument(format!("conversation.{problem}")))
}
