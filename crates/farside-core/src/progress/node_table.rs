//! The node table: one entry in shared memory for each PE of the node. An entry has the PE's event
//! counts and shared copy, and tells whether the PE is alive or stalled.

use crate::error::{Result, cannot};
use crate::os::clock::now;
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Atomics, SharedArray};
use crate::os::procfs;
use crate::os::procfs::Stat;
use crate::pe::{Locality, Pe};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicU32, AtomicU64};
use crate::sync::event_count::EventCount;
use crate::sync::shared_copy::SharedCopy;
use crate::topology::capacity::cpu_quota;
use crate::topology::numa::current_domain;
use nix::unistd::Pid;
use std::sync::Arc;
use std::time::Duration;

const CPU_WORDS: usize = libc::CPU_SETSIZE as usize / 64;

/// One PE's entry. It starts a new pair of cache lines, since CPUs fetch lines in pairs.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
struct NodeEntry {
    event_count: EventCount,
    /// The PE's agent sleeps on this.
    agent_events: EventCount,
    /// 1 if the PE has started a work item and has not come back to wait for it.
    needs_agent: AtomicU32,
    /// 1 while the PE is in the first barrier of finalize.
    finalizing: AtomicU32,
    /// The PE's process id, or 0 until the PE has joined.
    process: AtomicU32,
    /// When that process started, which tells it from a later process with the same id.
    started: AtomicU64,
    /// 1 once the PE's program has exited without finalizing. The process may stay alive to serve
    /// other nodes.
    exited: AtomicU32,
    /// The PE's network thread counts the iterations of its loop here.
    heartbeat: AtomicU32,
    /// One more than the NUMA domain that the PE ran in when it joined, or 0 until then.
    numa_domain: AtomicU32,
    /// The control group that limits the PE's CPU time, or 0.
    cpu_group: AtomicU64,
    /// The PE counts as stalled until this time, in milliseconds of the node's monotonic clock.
    stalled_until: AtomicU64,
    /// A bit for each CPU that some PE of the node may run on. Only the first entry's is used.
    cpus: [AtomicU64; CPU_WORDS],
    shared_copy: SharedCopy,
}

// SAFETY: every field is made of atomic integers.
unsafe impl Atomics for NodeEntry {}

/// This PE's view of the node's PEs.
pub struct NodeTable {
    locality: Locality,
    file: Arc<SharedFile>,
    #[cfg(not(loom))]
    entries: SharedArray<NodeEntry>,
    /// Loom's atomics cannot live in a mapped file.
    #[cfg(loom)]
    entries: Box<dyn std::ops::Deref<Target = [NodeEntry]> + Send + Sync>,
    /// How many CPUs this PE's control group can keep busy, if that is limited.
    cpu_quota: Option<f64>,
}

impl NodeTable {
    /// Maps the table, and fills in this PE's entry.
    pub fn join(file: Arc<SharedFile>, locality: Locality) -> Result<Self> {
        let size = locality.node().size();
        let (mapping, _) = file
            .map_section(size * size_of::<NodeEntry>(), Alignment::ANY)
            .map_err(cannot("map the node's shared memory"))?;
        file.claim(locality.index()).map_err(cannot("lock the node's shared memory"))?;
        let entries = SharedArray::<NodeEntry>::from(mapping);
        // The first entry gathers the CPUs of all the PEs.
        for cpu in crate::topology::cpus::allowed() {
            entries[0].cpus[cpu / 64].fetch_or(1 << (cpu % 64), Relaxed);
        }
        let own = &entries[locality.index()];
        let process = std::process::id();
        let quota = cpu_quota();
        own.cpu_group.store(quota.as_ref().map_or(0, |quota| quota.group), Relaxed);
        own.started.store(Stat::of(process).map_or(0, |stat| stat.started), Relaxed);
        own.numa_domain.store(current_domain() as u32 + 1, Relaxed);
        own.process.store(process, Relaxed);
        #[cfg(loom)]
        let entries = Box::new(entries);
        Ok(Self { locality, file, entries, cpu_quota: quota.map(|quota| quota.cpus) })
    }

    /// The table of a job of one PE, for the loom models.
    #[cfg(all(test, loom))]
    pub fn for_model() -> Self {
        thread_local!(static FILE: Arc<SharedFile> = SharedFile::create().unwrap().into());
        Self {
            locality: Locality::new(Pe(0), 0..1, 1),
            file: FILE.with(Arc::clone),
            entries: Box::new(vec![NodeEntry::default()]),
            cpu_quota: None,
        }
    }

    /// This PE.
    #[inline]
    pub fn me(&self) -> Pe {
        self.locality.me()
    }

    /// This PE and its node.
    #[inline]
    pub fn locality(&self) -> Locality {
        self.locality
    }

    #[inline(always)]
    fn own(&self) -> &NodeEntry {
        &self.entries[self.locality.index()]
    }

    fn entry(&self, pe: Pe) -> Option<&NodeEntry> {
        self.entries.get(self.locality.index_of(pe)?)
    }

    /// The number of PEs on the node.
    #[inline]
    pub fn size(&self) -> usize {
        self.locality.node().size()
    }

    /// How many CPUs the PEs that have joined can run on, together.
    pub fn cpus(&self) -> usize {
        self.entries[0].cpus.iter().map(|word| word.load(Relaxed).count_ones() as usize).sum()
    }

    /// How many CPUs' worth of time this PE gets if the node's PEs in its control group share
    /// their quota equally.
    pub fn cpu_share(&self) -> f64 {
        let group = self.own().cpu_group.load(Relaxed);
        let members =
            self.entries[..self.size()].iter().filter(|e| e.cpu_group.load(Relaxed) == group);
        self.cpu_quota.map_or(f64::INFINITY, |cpus| cpus / members.count() as f64)
    }

    /// The NUMA domain in which a PE of the node has joined, if it has.
    pub fn numa_domain(&self, pe: Pe) -> Option<usize> {
        (self.entry(pe)?.numa_domain.load(Relaxed) as usize).checked_sub(1)
    }

    /// The event count that `pe` notifies after it writes for a collective.
    #[inline]
    pub fn event_count(&self, pe: Pe) -> &EventCount {
        &self.entry(pe).expect("it is on this node").event_count
    }

    /// This PE's event count.
    #[inline(always)]
    pub fn own_events(&self) -> &EventCount {
        &self.own().event_count
    }

    /// The shared copy that the waiting threads of `pe` help with.
    #[inline]
    pub fn shared_copy(&self, pe: Pe) -> &SharedCopy {
        &self.entry(pe).expect("it is on this node").shared_copy
    }

    /// Called by this PE's agent. Unless `ready()` is true, it sleeps until the agent is woken, or
    /// for `limit` at most.
    pub fn agent_sleeps_unless(&self, ready: impl FnOnce() -> bool, limit: Duration) {
        self.own().agent_events.sleep_unless(ready, limit);
    }

    /// Wakes this PE's agent.
    pub fn wake_agent(&self) {
        self.own().agent_events.notify();
    }

    /// Wakes the agent of a PE of the node.
    pub fn wake_agent_of(&self, pe: Pe) {
        if let Some(entry) = self.entry(pe) {
            entry.agent_events.notify();
        }
    }

    /// Says whether a peer that waits for this PE should wake this PE's agent. It is only a hint.
    #[inline]
    pub fn set_needs_agent(&self, needs_agent: bool) {
        self.own().needs_agent.store(needs_agent.into(), Relaxed);
    }

    /// Wakes the agent of `pe` if that PE has left work to its agent. It clears the hint, so only
    /// the first caller pays for a wake-up.
    pub fn wake_agent_if_needed(&self, pe: Pe) {
        let Some(NodeEntry { agent_events, needs_agent, .. }) = self.entry(pe) else { return };
        if needs_agent.load(Relaxed) == 1 && needs_agent.swap(0, Relaxed) == 1 {
            agent_events.notify();
        }
    }

    /// The process of another PE of the node, if it is running. Each PE holds a lock on the shared
    /// file. A process that closes its descriptors loses that lock, so if the lock is free we look
    /// for the process in `/proc`.
    fn process(&self, index: usize) -> Option<Pid> {
        self.file.lock_holder(index).ok().flatten().or_else(|| {
            let NodeEntry { process, started, .. } = &self.entries[index];
            let process = process.load(Relaxed);
            (process != std::process::id() && procfs::is_running(process, started.load(Relaxed)))
                .then(|| Pid::from_raw(process as i32))
        })
    }

    /// The processes of the other PEs that are alive.
    pub fn other_processes(&self) -> impl Iterator<Item = Pid> {
        (0..self.size()).filter_map(|index| self.process(index))
    }

    /// Whether `pe` joined this node and its process has ended since.
    pub fn has_ended(&self, pe: Pe) -> bool {
        // A process cannot see its own file locks, and tests run several PEs in one.
        let Some(index) = self.locality.index_of(pe) else { return false };
        let process = self.entries[index].process.load(Relaxed);
        ![0, std::process::id()].contains(&process) && self.process(index).is_none()
    }

    /// Whether `pe` is on this node and will make no more calls, because its program or its process
    /// has ended.
    pub fn is_gone(&self, pe: Pe) -> bool {
        self.entry(pe).is_some_and(|entry| entry.exited.load(Relaxed) == 1) || self.has_ended(pe)
    }

    /// Tells the others that this PE's program has exited without finalizing.
    pub fn set_exited(&self) {
        self.own().exited.store(1, Relaxed);
    }

    /// Shows that this PE's network thread is running. Only that thread calls it.
    pub fn count_heartbeat(&self) {
        self.own().heartbeat.store(self.own().heartbeat.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// A count that changes while the network thread of a PE of the node is running.
    pub fn heartbeat(&self, pe: Pe) -> u32 {
        self.entry(pe).map_or(0, |entry| entry.heartbeat.load(Relaxed))
    }

    /// Whether this PE has said that it is stalled: waiting, with no work advancing.
    pub fn is_stalled(&self) -> bool {
        self.own().stalled_until.load(Relaxed) > now().as_millis() as u64
    }

    /// Tells the others that this PE is stalled. The statement expires after `period`.
    pub fn set_stalled(&self, period: Duration) {
        self.own().stalled_until.store((now() + period).as_millis() as u64, Relaxed);
    }

    /// Says whether this PE is in finalize, waiting for the others.
    pub fn set_finalizing(&self, is_finalizing: bool) {
        self.own().finalizing.store(is_finalizing.into(), Relaxed);
    }

    /// If every PE of the node is stalled, returns any PE that is waiting in finalize.
    pub fn finalizing_while_all_stall(&self) -> Option<Pe> {
        let now = now().as_millis() as u64;
        let entries = &self.entries[..self.size()];
        let all_stall = entries.iter().all(|entry| entry.stalled_until.load(Relaxed) > now);
        entries
            .iter()
            .position(|entry| all_stall && entry.finalizing.load(Relaxed) == 1)
            .map(|index| self.locality.node().pe(index))
    }

    /// If every PE of the node is either stalled or gone, returns any PE that is gone.
    pub fn gone_while_all_stall(&self) -> Option<Pe> {
        let now = now().as_millis() as u64;
        let stalls =
            |pe: &Pe| self.entry(*pe).is_some_and(|entry| entry.stalled_until.load(Relaxed) > now);
        let mut others = (0..self.size())
            .map(|index| self.locality.node().pe(index))
            .filter(|pe| !stalls(pe))
            .peekable();
        let first = *others.peek()?;
        others.all(|pe| self.is_gone(pe)).then_some(first)
    }
}
