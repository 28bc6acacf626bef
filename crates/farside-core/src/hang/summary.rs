//! Where the PEs of a job are, merged so that any number of them fit on a screen.

use crate::pe::name_pes;
use std::collections::BTreeMap;
use std::fmt::Write;

/// The most variants of one call that get a line each.
const VARIANTS: usize = 3;
/// The most calls that are listed.
const CALLS: usize = 8;
/// Stands for the details of the PEs past the last variant.
const OTHERS: &str = ", with other values";

/// For each call, such as "waits in shmem_wait_until at app.c:7": the PEs in it, by what they wait for and see.
#[derive(Default)]
pub struct Summary(BTreeMap<String, BTreeMap<String, Vec<usize>>>);

impl Summary {
    pub fn add(&mut self, call: &str, detail: &str, pes: impl IntoIterator<Item = usize>) {
        self.0.entry(call.into()).or_default().entry(detail.into()).or_default().extend(pes);
    }

    /// Adds the PEs below `size` that have no state yet.
    pub fn add_missing(&mut self, size: usize, call: &str) {
        let mut is_missing = vec![true; size];
        for &pe in self.0.values().flat_map(BTreeMap::values).flatten().filter(|&&pe| pe < size) {
            is_missing[pe] = false;
        }
        if is_missing.contains(&true) {
            self.add(call, "", (0..size).filter(|&pe| is_missing[pe]));
        }
    }

    /// For each call, its lines: the detail and the PEs. A hang is often the fault of the odd one out, so these are the
    /// commonest variant and the rarest ones, and then all others together.
    fn lines(&self) -> impl Iterator<Item = (&str, Vec<(&str, Vec<usize>)>)> {
        self.0.iter().map(|(call, variants)| {
            let mut lines: Vec<_> =
                variants.iter().map(|(detail, pes)| (&**detail, pes.clone())).collect();
            let merged = lines.extract_if(.., |line| line.0 == OTHERS);
            let mut others: Vec<_> = merged.flat_map(|line| line.1).collect();
            keep_odd_ones(
                &mut lines,
                |line| (line.1.len(), line.1.iter().min().copied()),
                VARIANTS,
            )
            .for_each(|line| others.extend(line.1));
            lines.extend((!others.is_empty()).then_some((OTHERS, others)));
            lines.iter_mut().for_each(|line| line.1.sort_unstable());
            (&**call, lines)
        })
    }

    /// A form for another node: a line for each variant, with tabs between its PEs, its call and its detail.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        for (call, lines) in self.lines() {
            for (detail, pes) in lines {
                let runs =
                    pes.chunk_by(|a, b| a + 1 == *b).map(|run| format!("{}+{}", run[0], run.len()));
                let _ = writeln!(text, "{}\t{call}\t{detail}", runs.collect::<Vec<_>>().join(" "));
            }
        }
        text
    }

    /// Adds the whole lines of what [`Self::encode`] has made, for a job of `size` PEs.
    pub fn decode(&mut self, text: &str, size: usize) {
        for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            let [runs, call, detail] = line.splitn(3, '\t').collect::<Vec<_>>()[..] else {
                continue;
            };
            let run = |text: &str| {
                let (first, len) = text.split_once('+')?;
                Some((first.parse().ok()?..size).take(len.parse().ok()?))
            };
            self.add(call, detail, runs.split(' ').filter_map(run).flatten());
        }
    }

    /// The report. Each line starts with a line break and two spaces.
    pub fn report(&self) -> String {
        let mut calls: Vec<_> = self.lines().collect();
        let count =
            |lines: &[(&str, Vec<usize>)]| lines.iter().map(|line| line.1.len()).sum::<usize>();
        let left_out = keep_odd_ones(&mut calls, |call| (count(&call.1), None), CALLS);
        let mut others: Vec<_> = left_out.flat_map(|call| call.1).flat_map(|line| line.1).collect();
        others.sort_unstable();
        let mut lines = Vec::new();
        for (call, variants) in calls {
            lines
                .extend(variants.into_iter().map(|(detail, pes)| (pes, format!("{call}{detail}"))));
        }
        lines.sort();
        lines.extend((!others.is_empty()).then(|| (others, "is somewhere else".into())));
        lines.iter().map(|(pes, state)| format!("\n  {} {state}", name_pes(pes))).collect()
    }
}

/// Keeps the largest of `items` and the smallest ones, `most` in all, and returns the rest.
fn keep_odd_ones<T>(
    items: &mut Vec<T>,
    size: impl Fn(&T) -> (usize, Option<usize>),
    most: usize,
) -> std::vec::Drain<'_, T> {
    items.sort_by_key(size);
    let last = items.len().saturating_sub(1);
    items.drain((most - 1).min(last)..last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pes_are_named_by_their_runs() {
        assert_eq!(name_pes(&[5]), "PE 5");
        assert_eq!(name_pes(&[0, 1, 2, 7]), "each of PE 0 to PE 2, PE 7");
        assert_eq!(name_pes(&[1, 3, 5, 7]), "each of PE 1 to PE 7 in steps of 2");
        assert_eq!(name_pes(&[0, 1, 4, 9, 16, 25]), "each of PE 0, PE 1, PE 4, PE 9 and 2 more");
    }

    #[test]
    fn ten_thousand_pes_in_different_states_fit_on_a_screen_that_shows_the_odd_one() {
        let (mut job, size) = (Summary::default(), 10_000);
        for first in (0..size - 100).step_by(100) {
            let mut node = Summary::default();
            for pe in first..first + 100 {
                let call =
                    if pe == 4242 { "computes".into() } else { format!("waits at {}", pe % 40) };
                node.add(&call, &format!(", and sees {pe}"), [pe]);
            }
            job.decode(&node.encode(), size);
        }
        job.add_missing(size, "is silent");
        let report = job.report();
        assert!(
            report.lines().count() < 35 && report.lines().all(|line| line.len() < 160),
            "{report}"
        );
        assert!(report.contains("\n  PE 4242 computes, and sees 4242"), "{report}");
        assert!(report.contains("\n  each of PE 9900 to PE 9999 is silent"), "{report}");
    }
}
