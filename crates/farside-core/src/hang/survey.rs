//! Asking the PEs of a job where they are.

use super::summary::Summary;
use super::table::{Entry, StatusTable};
use crate::memory::regions::RegionId;
use crate::os::procfs::{self, Stat};
use crate::protocol::Network;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;
use std::time::{Duration, Instant};

/// The time in which a waiting thread notices a question: a little over two liveness checks.
const NOTICE: Duration = Duration::from_millis(250);
/// The longest that a survey waits for a node, or for threads that are reading debug information.
const PATIENCE: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(5);
/// The bytes in a node's reply.
const REPLY: usize = 8 << 10;
/// The first byte of a message: ask the node's PEs, or return their answers. A reply starts with 1 if it is final.
const ASK: u8 = 0;
const COLLECT: u8 = 1;

/// The state of a PE, as its call and its detail.
fn state_of(entry: &Entry, question: u32) -> (String, String) {
    let process = entry.process.load(Relaxed);
    let has_answered = entry.question.load(Acquire) == question;
    let text = if has_answered { entry.text() } else { String::new() };
    let (call, detail) = text.split_once('\t').unwrap_or_default();
    // A process of another PID namespace cannot be looked up, but then it may have answered.
    let is_running = has_answered || procfs::is_running(process, entry.started.load(Relaxed));
    let call = match call {
        _ if entry.has_exited.load(Relaxed) == 1 || !is_running => "has exited",
        "" if Stat::of(process).is_some_and(|stat| stat.is_stopped) => "is stopped",
        "" if entry.answering.load(Relaxed) > 0 => "waits in the library",
        "" => "is in the program's own code",
        call => call,
    };
    (call.into(), detail.into())
}

impl StatusTable {
    fn ask(&self) {
        self.head().question.fetch_add(1, Relaxed);
    }

    fn is_answering(&self) -> bool {
        self.entries().any(|entry| entry.answering.load(Acquire) > 0)
    }

    fn collect(&self, summary: &mut Summary) {
        let question = self.head().question.load(Relaxed);
        for entry in self.entries() {
            let (call, detail) = state_of(entry, question);
            summary.add(&call, &detail, [entry.pe.load(Relaxed) as usize]);
        }
    }

    /// Does what another node's survey asks for.
    pub(super) fn serve(&self, message: &mut [u8]) -> Option<()> {
        let (first, reply) = message.split_first_mut()?;
        if *first == ASK {
            self.ask();
            return Some(());
        }
        let mut summary = Summary::default();
        *first = (!self.is_answering()).into();
        self.collect(&mut summary);
        reply.iter_mut().zip(summary.encode().bytes()).for_each(|(place, byte)| *place = byte);
        Some(())
    }

    /// Asks the PEs of this node, and through `network` those of the others, and returns the report. `answer` answers for
    /// the calling thread.
    pub(super) fn survey(&self, network: Option<&Arc<Network>>, answer: impl FnOnce()) -> String {
        let size = self.head().job_size.load(Relaxed) as usize;
        let (mut summary, stream) = (Summary::default(), network.map(Network::shared_stream));
        let mut nodes: Vec<_> =
            network.into_iter().flat_map(|network| network.other_nodes()).collect();
        let exchange = |nodes: &[_], message: &[u8], limit| {
            let send = |stream: &crate::protocol::NetworkStream| {
                stream.exchange_with_all(nodes, RegionId::STATUS, message, limit)
            };
            stream.as_ref().map(send).unwrap_or_default()
        };
        self.ask();
        answer();
        let replies = exchange(&nodes, &[ASK], PATIENCE / 3);
        nodes =
            nodes.into_iter().zip(replies).filter_map(|(pe, reply)| reply.and(Some(pe))).collect();
        std::thread::sleep(NOTICE);
        let (deadline, mut message) = (Instant::now() + PATIENCE, vec![0; REPLY]);
        message[0] = COLLECT;
        while self.is_answering() && Instant::now() < deadline {
            std::thread::sleep(PAUSE);
        }
        self.collect(&mut summary);
        while !nodes.is_empty() {
            let mut replies = exchange(&nodes, &message, PATIENCE / 3).into_iter();
            nodes.retain(|_| {
                let Some(reply) = replies.next().flatten() else { return false };
                let asks_again = reply[0] == 0 && Instant::now() < deadline;
                if !asks_again {
                    summary.decode(&String::from_utf8_lossy(&reply[1..]), size);
                }
                asks_again
            });
            std::thread::sleep(PAUSE);
        }
        let missing =
            if self.is_whole_job() { "is starting" } else { "is on a node that does not answer" };
        summary.add_missing(size, missing);
        summary.report()
    }
}

/// A running job that has PEs on this machine, as another process sees it.
pub struct RunningJob {
    /// One of the job's processes.
    pub process: u32,
    /// The tables of its nodes on this machine.
    tables: Vec<StatusTable>,
}

impl RunningJob {
    /// The jobs in which these processes are PEs.
    pub fn among(processes: impl IntoIterator<Item = u32>) -> Vec<Self> {
        let (mut jobs, mut seen) = (Vec::<Self>::new(), std::collections::HashSet::new());
        let id = |table: &StatusTable| table.head().job.load(Relaxed);
        for process in processes {
            let tables =
                if seen.contains(&process) { Vec::new() } else { StatusTable::of_process(process) };
            for table in tables {
                seen.extend(table.entries().map(|entry| entry.process.load(Relaxed)));
                match jobs.iter_mut().find(|job| id(&job.tables[0]) == id(&table)) {
                    Some(job) => job.tables.push(table),
                    None => jobs.push(Self { process, tables: vec![table] }),
                }
            }
        }
        jobs
    }

    /// The number of its PEs.
    pub fn size(&self) -> usize {
        self.tables[0].head().job_size.load(Relaxed) as usize
    }

    /// Asks where each PE is, and returns the report. Each of its lines starts with a line break.
    pub fn survey(&self) -> String {
        let here: usize = self.tables.iter().map(|table| table.entries().count()).sum();
        let from_a_pe = (here < self.size()).then(|| self.survey_through_a_pe()).flatten();
        from_a_pe.unwrap_or_else(|| self.survey_this_machine())
    }

    fn survey_this_machine(&self) -> String {
        let (deadline, mut summary) = (Instant::now() + NOTICE + PATIENCE, Summary::default());
        self.tables.iter().for_each(StatusTable::ask);
        std::thread::sleep(NOTICE);
        while self.tables.iter().any(StatusTable::is_answering) && Instant::now() < deadline {
            std::thread::sleep(PAUSE);
        }
        self.tables.iter().for_each(|table| table.collect(&mut summary));
        summary.add_missing(self.size(), "cannot be asked");
        summary.report()
    }

    /// Only a PE can reach the other machines. An idle network thread looks at the table twice a second.
    fn survey_through_a_pe(&self) -> Option<String> {
        let (table, start) =
            (Some(&self.tables[0]).filter(|table| !table.is_whole_job())?, Instant::now());
        let [asked, begun, finished] = &table.head().surveys;
        let number = asked.fetch_add(1, Relaxed) + 1;
        while finished.load(Acquire) < number {
            let limit = if begun.load(Relaxed) < number { PATIENCE } else { 4 * PATIENCE };
            (start.elapsed() < limit).then(|| std::thread::sleep(PAUSE))?;
        }
        Some(table.head().text())
    }
}
