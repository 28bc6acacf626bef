//! The timeline, in the JSON trace event format that Perfetto reads.

use super::causes::Cause;
use super::recording::{Recording, TracedCall};
use farside_core::api::trace_log::NO_PE;
use serde_json::{Value, json};
use std::io::{Result, Write};

pub fn write(file: &mut dyn Write, recording: &Recording, causes: &[Cause]) -> Result<()> {
    let micros = |time: u64| time.saturating_sub(recording.start) as f64 / 1e3;
    // Trace viewers treat process 0 and thread 0 as the kernel's, and need thread ids to be unique
    // across processes.
    let on_track = |call: &TracedCall, mut event: Value| {
        (event["pid"], event["tid"]) = (
            json!(call.pe + 1),
            json!(usize::from(call.event.thread) * recording.pes + call.pe + 1),
        );
        event
    };
    let names = (0..recording.pes)
        .map(|pe| json!({"ph": "M", "name": "process_name", "pid": pe + 1, "args": {"name": format!("PE {pe}")}}));
    let notices = recording
        .notices()
        .into_iter()
        .map(|notice| json!({"ph": "i", "s": "g", "name": notice, "ts": 0}));
    let slices = recording.calls.iter().map(|call| {
        let (event, (routine, place)) = (&call.event, &*call.site);
        let details = [
            ("at", (!place.is_empty()).then(|| json!(place))),
            ("pe", (event.peer != NO_PE).then(|| json!(event.peer))),
            ("bytes", (event.bytes > 0).then(|| json!(event.bytes))),
            ("blocked_ns", (event.blocked > 0).then(|| json!(event.blocked))),
            ("unfinished", (event.end == 0).then_some(Value::Bool(true))),
        ];
        let args: Value = details.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let time = if event.end == 0 { recording.end } else { event.end }.saturating_sub(event.start).max(2);
        on_track(call, json!({"ph": "X", "name": routine, "ts": micros(event.start), "dur": time as f64 / 1e3, "args": args}))
    });
    // Perfetto draws an arrow from whichever slice began first, but a wait begins before the signal
    // that ends it. So the arrow points to an extra slice that covers the wait's last nanosecond.
    let arrows = causes.iter().filter(|cause| cause.is_write).enumerate().flat_map(|(id, cause)| {
        let (waker, waiter) = (&recording.calls[cause.waker], &recording.calls[cause.waiter]);
        let arrow = |phase, time| json!({"ph": phase, "bp": "e", "cat": "signal", "name": "signal", "id": id, "ts": micros(time)});
        let seen = waiter.event.end - 1;
        [
            on_track(waker, arrow("s", waker.event.start)),
            on_track(waiter, json!({"ph": "X", "name": "seen", "ts": micros(seen), "dur": 0.001})),
            on_track(waiter, arrow("f", seen)),
        ]
    });
    let mut separator = r#"{"displayTimeUnit":"ns","traceEvents":["#;
    for event in names.chain(notices).chain(slices).chain(arrows) {
        write!(file, "{}\n{event}", std::mem::replace(&mut separator, ","))?;
    }
    writeln!(file, "]}}")
}
