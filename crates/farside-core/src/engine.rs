//! One PE's engine: its memory, its heap and its predefined teams.

use crate::bootstrap::{Launcher, Membership};
use crate::config::Config;
use crate::context::indirect::IndirectMemory;
use crate::error::{Error, Fatal, Result};
use crate::hang::Respondent;
use crate::heap::{Heap, HeapLayout, HeapState, ReleasedBlocks, checked_size};
use crate::inspect::Inspector;
use crate::memory::Memory;
use crate::memory::backing::Backing;
use crate::memory::objects::Objects;
use crate::memory::statics::{Statics, hull};
use crate::memory::symmetric::SymmetricRegion;
use crate::os::cancellation::Uncancellable;
use crate::os::executable;
use crate::os::file::SharedFile;
use crate::os::red_zones;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe};

use crate::memory::regions::{RegionId, RegionTable};
use crate::progress::node_table::NodeTable;
use crate::progress::poll_list::Pollable;
use crate::progress::waiter::{WaitObserver, Waiter};
use crate::protocol::{Connectivity, JobPhase, Network};
use crate::runtime::Runtime;
use crate::sync::lock;
use crate::team::Team;
use crate::team::rounds::{self, Member};
use crate::team::slot_table::{self, SlotTable};
use crate::team::tag::{Kind, Tag};
use crate::topology::capacity::{address_space_left, total_memory};
use crate::transport::startup::StartupNetwork;
use crate::transport::{Transport, Worker, large, selection};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How long a PE waits for its last messages to arrive.
pub const DELIVERY: Duration = Duration::from_secs(30);

/// Everything that one PE has. A process can hold several engines, as the MPI library and the tests do.
pub struct Engine {
    /// The settings that it started with.
    pub config: Config,
    /// The symmetric regions.
    pub memory: Arc<Memory>,
    /// The symmetric memory that peers do not map.
    pub indirect: Arc<IndirectMemory>,
    /// The heap's layout.
    pub layout: HeapLayout,
    /// The team of all PEs.
    pub world: Team,
    /// The team of the PEs on this node.
    pub shared: Team,
    /// Its agent, its network and its streams.
    pub runtime: Arc<Runtime>,
    /// The memory that other PEs can name.
    pub regions: Arc<RegionTable>,
    /// The node's shared memory.
    pub(crate) file: Arc<SharedFile>,
    /// What says where this PE is, unless the engine is simulated.
    pub(crate) respondent: Option<Arc<Respondent>>,
    waiter: Arc<Waiter>,
    state: Mutex<HeapState>,
    /// The blocks that this PE has finished with, and that its peers may not have.
    pub released: ReleasedBlocks,
}

impl Engine {
    /// Joins the job of `launcher`, and starts the engine. All PEs call it together. A failure of the network
    /// is `fatal`, and so is a mistake that the checker finds.
    pub fn join(launcher: &Launcher, config: Config, fatal: Fatal) -> Result<Self> {
        let (membership, network) = launcher.join(&config, |job| {
            selection::start(config.transport, job).map(StartupNetwork::from)
        })?;
        Self::start(membership, network.map(StartupNetwork::into_back_end), config, fatal)
    }

    /// The same, for a PE that knows its job. If that has several nodes, the PE has published the address of
    /// the worker in `back_end`.
    pub(crate) fn start(
        Membership { locality, machine_pes, file, cluster }: Membership,
        back_end: Option<(Arc<dyn Transport>, Box<dyn Worker>)>,
        config: Config,
        fatal: Fatal,
    ) -> Result<Self> {
        let file = Arc::new(file);
        let node_table = NodeTable::join(file.clone(), locality)?;
        let slots = SlotTable::map(&file, locality)?;
        let inspector = Inspector::new(&config, &file, locality, fatal)?;
        let observer = inspector.clone().map(|inspector| inspector as Arc<dyn WaitObserver>);
        let waiter = Arc::new(Waiter::new(node_table, observer));
        let regions = Arc::<RegionTable>::default();
        let network = back_end.zip(cluster).map(|((transport, worker), cluster)| {
            let connectivity = Connectivity { transport, worker, cluster };
            Network::start(connectivity, regions.clone(), &waiter, config.timeout, fatal)
        });
        let runtime =
            Arc::new(Runtime::new(waiter.clone(), network.transpose()?, inspector.clone()));
        if let Some((checker, network)) = inspector
            .as_ref()
            .and_then(|inspector| inspector.checker())
            .zip(runtime.network.as_ref())
        {
            checker.connect(network, &regions);
        }
        let respondent = (!waiter.is_threadless())
            .then(|| Respondent::start(&file, &runtime, &regions))
            .transpose()?;
        Team::predefined(&runtime, &slots, locality.node(), slot_table::FIRST_BARRIER)
            .extremes(Kind::Init, 0)?;
        let world = Team::predefined(&runtime, &slots, locality.world(), slot_table::WORLD);
        let shared = Team::predefined(&runtime, &slots, locality.node(), slot_table::SHARED);
        rounds::warm_up(&world);
        let locality = if inspector.is_some() { locality.inspected() } else { locality };
        let (statics, is_watched) = map_statics(&file, &world, locality, config.modes())?;
        waiter.count_cpus(machine_pes);
        let has_red_zones = is_watched || config.check.is_some();
        let size =
            config.heap_size.map(|size| if has_red_zones { checked_size(size) } else { size });
        let (heap, layout) = map_heap(&file, &world, locality, size)?;
        let memory =
            Arc::new(Memory::new(heap, statics, config.check.map(|_| Objects::new(fatal))));
        regions.set(RegionId::SYMMETRIC, memory.clone());
        if let Some(respondent) = &respondent {
            respondent.memory.set(&memory);
        }
        if let Some(inspector) = inspector {
            begin_inspection(&inspector, &config, &world, &memory)?;
        }
        let backing = Backing::new(memory.heap().clone(), runtime.huge_pages.clone());
        let state =
            HeapState::new(layout, machine_pes, (config.commits_heap, has_red_zones), backing)
                .into();
        let released = ReleasedBlocks::default();
        Ok(Self {
            config,
            indirect: IndirectMemory::new(memory.clone(), fatal).into(),
            memory,
            layout,
            world,
            shared,
            runtime,
            regions,
            file,
            respondent,
            waiter,
            state,
            released,
        })
    }

    /// This PE.
    #[inline]
    pub fn me(&self) -> Pe {
        Pe(self.world.rank())
    }

    /// This PE's network, if the job has several nodes.
    #[inline]
    pub fn network(&self) -> Option<&Arc<Network>> {
        self.runtime.network.as_ref()
    }

    /// This PE's waiter.
    #[inline]
    pub fn waiter(&self) -> &Waiter {
        &self.waiter
    }

    /// Has this PE and its peers help with each other's large puts, unless this PE has no CPU of its own or is
    /// inspected. One engine of a process calls it.
    pub(crate) fn share_copies(&self) {
        let has_peers = self.memory.locality().node().size() > 1;
        if has_peers && !self.waiter.is_crowded() && !self.waiter.is_watched() {
            large::enable(self.memory.clone(), self.waiter.clone());
        }
    }

    /// The heap, for one collective call on the world team.
    pub fn heap(&self) -> Heap<'_> {
        let state = lock(&self.state);
        Heap {
            state,
            released: &self.released,
            memory: &self.memory,
            world: &self.world,
            network: self.runtime.network.as_deref(),
            _uncancellable: Uncancellable::begin(),
        }
    }

    /// A barrier for a repeated init. A failed nonblocking collective makes all later ones on its team fail, and
    /// this clears that state of the predefined teams, unless some PE has work pending.
    pub fn renew(&self) -> Result<()> {
        let tag = Tag::new(Kind::Init, 1);
        self.world.quiet_all();
        if self.world.extremes(tag, self.runtime.agent.is_busy().into())? == [0, 0] {
            [&self.world, &self.shared].into_iter().for_each(Team::reset_sequence);
        }
        self.world.sync(tag)
    }

    /// Runs the first barrier of finalize. Meanwhile a peer that waits in vain can say that this PE is finalizing.
    pub fn finishing<T>(&self, barrier: impl FnOnce() -> T) -> T {
        self.waiter().node_table().set_finalizing(true);
        let outcome = barrier();
        self.waiter().node_table().set_finalizing(false);
        outcome
    }

    /// Brings the engine back to its start: no thread, nothing pending, and an empty heap. All PEs call
    /// it together. Returns how many of this PE's collective calls could never have finished.
    pub fn wind_down(&self) -> Result<u64> {
        self.world.quiet_all();
        // Until every PE is here, one may be counting on this PE's plans.
        let [_, is_busy] = self.finishing(|| {
            self.world.extremes(Kind::Finalize, self.runtime.agent.is_busy().into())
        })?;
        self.runtime.agent.stop();
        let unfinished = if is_busy == 1 { self.settle()? } else { 0 };
        if let Some(observer) = self.waiter.observer() {
            observer.joins_work();
        }
        [&self.world, &self.shared].into_iter().for_each(Team::reset_sequence);
        self.heap().clear();
        self.leave_network().map(|()| unfinished)
    }

    /// Brings the network to a state in which any PE may exit. All PEs call it together.
    ///
    /// UCX may abort a process whose peer exits while the two are connecting. So the exchange runs twice. The first
    /// opens every connection that an exchange needs, while no PE can leave, and the second opens none.
    pub fn leave_network(&self) -> Result<()> {
        if let Some(inspector) = self.world.inspector() {
            inspector.set_active(false);
        }
        let Some(network) = self.network() else { return Ok(()) };
        // A PE may exit once it is past the second exchange, so all must expect that before they enter it.
        network.enter(JobPhase::Leaving);
        for _ in 0..2 {
            self.world.extremes(Kind::Finalize, 0)?;
            network.deliver(DELIVERY);
        }
        network.flush_replies();
        network.enter(JobPhase::Finalized);
        Ok(())
    }

    /// Cancels the plans, and runs the pending collective calls until no PE can take another step. Then it cancels
    /// the calls that are left, and returns their number.
    fn settle(&self) -> Result<u64> {
        self.runtime.agent.cancel(false);
        let mut before = None;
        loop {
            self.runtime.agent.poll();
            if let Some(network) = self.network() {
                network.deliver(DELIVERY);
            }
            let moves = Some(self.waiter.moves());
            let has_moved = std::mem::replace(&mut before, moves) != moves;
            if self.world.extremes(Kind::Finalize, has_moved.into())? == [0, 0] {
                let unfinished = self.runtime.agent.cancel(true);
                self.runtime.agent.stop();
                return self.world.sync(Kind::Finalize).map(|()| unfinished);
            }
        }
    }
}

fn begin_inspection(
    inspector: &Inspector,
    config: &Config,
    world: &Team,
    memory: &Arc<Memory>,
) -> Result<()> {
    let mine =
        [config.reorder.flatten().unwrap_or_else(|| fastrand::u32(..).into()), fastrand::u64(..)];
    let [seed, job] = world.combine(Kind::Init, mine, |first, _| first)?;
    if config.reorder.is_some() && world.rank() == 0 {
        say(format_args!(
            "farside: reordering with seed {seed}; --reorder={seed} repeats its choices"
        ));
    }
    inspector.offer(memory, &world.agent().waiter, seed, job);
    Ok(())
}

/// Maps the static data. If the PEs run different programs, they have no symmetric variables, and it gives `None`.
/// Also returns whether some PE runs under AddressSanitizer or Valgrind.
fn map_statics(
    file: &Arc<SharedFile>,
    world: &Team,
    locality: Locality,
    modes: usize,
) -> Result<(Option<Statics>, bool)> {
    let segments = executable::segments();
    let (bytes, pes) = (hull(&segments).len(), locality.node().size());
    // The job's first exchange also compares the modes, on which the file's later sections depend.
    let is_watched = red_zones::are_watched().into();
    let figures = [modes as u64, modes as u64, segments.identity, segments.identity, is_watched];
    let all = world.combine(Kind::Init, figures, |a, b| {
        [a[0].min(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].max(b[3]), a[4] | b[4]]
    })?;
    if all[..2] != figures[..2] {
        return Err(Error::UnequalModes);
    } else if all[..4] != figures[..4] {
        return Ok((None, all[4] == 1));
    }
    let region = SymmetricRegion::map(file, locality, bytes, 1)
        .map_err(|_| Error::NoAddressSpace { what: "the static data", bytes, pes })?;
    Ok((Some(Statics::new(region, segments)), all[4] == 1))
}

/// Reserves the heap that the user asked for, or else the largest that is of use and that every PE
/// can map.
fn map_heap(
    file: &Arc<SharedFile>,
    world: &Team,
    locality: Locality,
    asked: Option<usize>,
) -> Result<(SymmetricRegion, HeapLayout)> {
    const SMALLEST: usize = 2 << 20;
    let pes = locality.node().size();
    let asked = world.extremes(Kind::Init, asked.map_or(0, |size| size + 1))?[1].checked_sub(1);
    // Half of a limited address space is left for the program, and a quarter of an unlimited one
    // is enough for any job.
    let room = address_space_left().map_or(1 << 45, |left| left / 2).min(file.room());
    // Rounding the stride and aligning the section take up to three units.
    let share = (room / pes).saturating_sub(3 * HeapLayout::new(room / pes).unit());
    let mut size = match asked {
        Some(size) => size,
        None => world.extremes(Kind::Init, total_memory().min(share).max(SMALLEST))?[0],
    };
    loop {
        let (layout, end) = (HeapLayout::new(size), file.end());
        let region = SymmetricRegion::map(file, locality, layout.stride(), layout.align);
        let [all_mapped, _] = world.extremes(Kind::Init, region.is_ok().into())?;
        match region {
            Ok(region) if all_mapped == 1 => return Ok((region, layout)),
            _ if asked.is_none() && size / 2 >= SMALLEST => size /= 2,
            _ => {
                return Err(Error::NoAddressSpace { what: "the symmetric heap", bytes: size, pes });
            }
        }
        file.rewind(end);
    }
}
