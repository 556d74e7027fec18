//! Decide requests as `POST /v1/systemone` takes them, and its answers as Decide's.

use gauntlet_proto::v1::question::Kind;
use gauntlet_proto::v1::{DecideRequest, Decision, FailureKind, OptionProbability, Question};
use gauntlet_requests::system_one;
use serde_json::{Map, Value, json};

use super::reply::ServerStats;
use super::{Failure, Reply};

pub fn body(model: &str, request: &DecideRequest) -> Value {
    let named = request.questions.iter().enumerate().map(|(index, it)| (name(index), system_one::to_json(it)));
    json!({"model": model, "state": request.state, "questions": named.collect::<Map<_, _>>()})
}

fn name(index: usize) -> String {
    format!("q{index}")
}

/// Reads a response with the status 200. It is a failure unless every question has an answer.
pub fn reply(request: &DecideRequest, body: &[u8], server_timing: &str) -> Result<Reply, Failure> {
    let mut reply = Reply::default();
    let body: Value = serde_json::from_slice(body)
        .map_err(|error| Failure::new(FailureKind::Malformed, format!("the reply is not JSON: {error}")))?;
    for (index, question) in request.questions.iter().enumerate() {
        let (name, answer) = (name(index), &body["answers"][name(index)]);
        if !answer["error"].is_null() {
            return Err(failure(&name, answer));
        }
        let malformed = || Failure::new(FailureKind::Malformed, format!("{name} has no answer of its type: {answer}"));
        reply.decisions.push(decision(question, answer).ok_or_else(malformed)?);
    }
    let count = |field: &str| body["usage"][field].as_u64().and_then(|count| count.try_into().ok());
    let own_ms = |field: &str| body["timings"][field].as_f64().map(|seconds| seconds * 1000.0);
    reply.server_stats = ServerStats {
        input_tokens: count("input_tokens"),
        cached_tokens: count("cached_tokens"),
        output_tokens: Some(0),
        queue_ms: own_ms("queue_seconds").or(phase_ms(server_timing, "queue")),
        compute_ms: own_ms("compute_seconds").or(phase_ms(server_timing, "forward")),
        version: None,
    };
    Ok(reply)
}

/// Some servers report a question's failure in place of its answer.
fn failure(name: &str, answer: &Value) -> Failure {
    let kind = match answer["error"].as_str().unwrap_or_default() {
        "invalid_question" | "invalid_input" | "max_length_exceeded" | "scan_budget_exceeded" => FailureKind::Rejected,
        "deadline_exceeded" => FailureKind::Timeout,
        "unavailable" => FailureKind::Overloaded,
        _ => FailureKind::ServerError,
    };
    Failure::new(kind, format!("{name} failed: {answer}"))
}

fn decision(question: &Question, answer: &Value) -> Option<Decision> {
    let probability = |value: &Value| value.as_f64().filter(|it| (0.0..=1.0 + 1e-6).contains(it));
    let listed =
        |label: String| Some(OptionProbability { probability: probability(&answer["probabilities"][&label])?, label });
    let options: Vec<_> = match question.kind.as_ref()? {
        Kind::YesNo(_) => {
            let yes = probability(&answer["noul"])?;
            let option = |(label, probability): (&str, f64)| OptionProbability { label: label.into(), probability };
            [("yes", yes), ("no", 1.0 - yes)].map(option).into()
        }
        Kind::Choice(choice) => choice.options.iter().cloned().map(listed).collect::<Option<_>>()?,
        Kind::Score(scale) => (0..=i64::from(scale.max) - i64::from(scale.min))
            .map(|level| listed(level.to_string()))
            .collect::<Option<_>>()?,
    };
    // A choice is the server's own. Otherwise the likeliest option is the label, and the first of them in a tie.
    let likeliest = options.iter().rev().max_by(|a, b| a.probability.total_cmp(&b.probability))?;
    let label = answer["choice"].as_str().unwrap_or(&likeliest.label).to_owned();
    Some(Decision { label, options, expected_score: answer["score"].as_f64() })
}

/// Reads one phase of a `Server-Timing` header, such as `queue;dur=0.008, forward;dur=4.871`.
fn phase_ms(server_timing: &str, phase: &str) -> Option<f64> {
    let mut parts = server_timing
        .split(',')
        .map(|it| it.split(';').map(str::trim))
        .find_map(|mut parts| (parts.next() == Some(phase)).then_some(parts))?;
    parts.find_map(|part| part.strip_prefix("dur=")?.parse().ok()).filter(|ms: &f64| ms.is_finite() && *ms >= 0.0)
}
