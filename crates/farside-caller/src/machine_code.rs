//! What the program's x86-64 instructions show: whether a load is a poll, and where a tail call was made.

use farside_core::api::LoadUse;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, UsedMemory,
};
use std::collections::{BTreeSet, VecDeque};
use std::ffi::{c_int, c_void};

/// Up to `most` bytes from `address` on, if they are in a readable segment of a loaded file.
fn bytes_at(address: usize, most: usize) -> Option<Vec<u8>> {
    type Search = (usize, usize, Option<Vec<u8>>);
    unsafe extern "C" fn visit(
        file: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and keeps the file mapped during the call. `search` is the variable below.
        unsafe {
            let (file, (address, most, found)) = (&*file, &mut *search.cast::<Search>());
            for header in std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into()) {
                let skip = (*address as u64).wrapping_sub(file.dlpi_addr + header.p_vaddr);
                if header.p_type == libc::PT_LOAD
                    && header.p_flags & libc::PF_R != 0
                    && skip < header.p_memsz
                {
                    let len = (*most).min((header.p_memsz - skip) as usize);
                    let start = std::ptr::with_exposed_provenance::<u8>(*address);
                    *found = Some((0..len).map(|at| start.add(at).read_volatile()).collect());
                }
            }
            found.is_some().into()
        }
    }
    let mut search: Search = (address, most, None);
    // SAFETY: the callback uses `search` only during the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.2
}

fn decode(address: usize) -> Option<Instruction> {
    let bytes = bytes_at(address, 15)?;
    let instruction = Decoder::with_ip(64, &bytes, address as u64, DecoderOptions::NONE).decode();
    (!instruction.is_invalid()).then_some(instruction)
}

/// The instructions that may run after the one at `start`, nearest first and with that one. Calls are stepped over, and so are the jumps that `leaves` accepts.
fn reachable(
    start: usize,
    leaves: impl Fn(&Instruction) -> bool,
) -> impl Iterator<Item = Instruction> {
    let (mut queue, mut seen) = (VecDeque::from([start]), BTreeSet::new());
    std::iter::from_fn(move || {
        let mut unseen = std::iter::from_fn(|| queue.pop_front()).filter(|&at| seen.insert(at));
        let instruction = unseen.find_map(decode)?;
        let next = Some(instruction.next_ip());
        let target = Some(instruction.near_branch_target()).filter(|_| !leaves(&instruction));
        let successors = match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => [next, None],
            FlowControl::ConditionalBranch => [next, target],
            FlowControl::UnconditionalBranch => [None, target],
            _ => [None, None],
        };
        queue.extend(successors.into_iter().flatten().map(|at| at as usize));
        Some(instruction)
    })
}

/// The places whose values depend on one load.
#[derive(Default)]
struct Dependents {
    registers: BTreeSet<Register>,
    /// Slots of the stack, by their base and displacement.
    slots: BTreeSet<(Register, u64)>,
    flags: bool,
}

fn stack_slot(memory: &UsedMemory) -> Option<(Register, u64)> {
    let is_in_frame = memory.base() == Register::RBP && (memory.displacement() as i64) < 0;
    (memory.base() == Register::RSP || is_in_frame).then(|| (memory.base(), memory.displacement()))
}

fn reads(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Write | OpAccess::None | OpAccess::NoMemAccess)
}

fn writes(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess)
}

fn set<T: Ord>(places: &mut BTreeSet<T>, place: T, depends: bool) {
    _ = if depends { places.insert(place) } else { places.remove(&place) };
}

impl Dependents {
    /// Follows one instruction, and returns whether it uses a dependent value. If `may_be_the_load`, so does any read of memory off the stack.
    fn follow(&mut self, instruction: &Instruction, may_be_the_load: bool) -> bool {
        let mut factory = InstructionInfoFactory::new();
        let (info, address) =
            (factory.info(instruction), [instruction.memory_base(), instruction.memory_index()]);
        let is_value =
            |register| instruction.mnemonic() == Mnemonic::Lea || !address.contains(&register);
        let depends = self.flags && instruction.rflags_read() != 0
            || info.used_registers().iter().any(|used| {
                reads(used.access())
                    && is_value(used.register())
                    && self.registers.contains(&used.register().full_register())
            })
            || info.used_memory().iter().any(|used| {
                reads(used.access())
                    && stack_slot(used).map_or(may_be_the_load, |slot| self.slots.contains(&slot))
            });
        for used in info
            .used_registers()
            .iter()
            .filter(|used| writes(used.access()) && used.register() != Register::RSP)
        {
            set(&mut self.registers, used.register().full_register(), depends);
        }
        for slot in
            info.used_memory().iter().filter(|used| writes(used.access())).filter_map(stack_slot)
        {
            set(&mut self.slots, slot, depends);
        }
        if instruction.rflags_modified() != 0 {
            self.flags = depends;
        }
        depends
    }

    /// Forgets what a call may overwrite.
    fn call(&mut self) {
        use Register::{R12, R13, R14, R15, RBP, RBX};
        self.registers.retain(|register| [RBX, RBP, R12, R13, R14, R15].contains(register));
        self.flags = false;
    }
}

/// How instrumented code uses the load that follows the hook which returns to `code`. Each load has a hook of its own, so it is
/// the only one before the next call.
pub fn load_use(code: usize) -> LoadUse {
    /// How many instructions are followed from the load, and how many may lie near a loop's branch.
    const FOLLOWED: usize = 64;
    const NEAR_BRANCH: usize = 48;
    let (mut at, mut dependents, mut may_be_the_load) = (code, Dependents::default(), true);
    for _ in 0..FOLLOWED {
        let Some(instruction) = decode(at) else { break };
        let depends = dependents.follow(&instruction, may_be_the_load);
        at = instruction.next_ip() as usize;
        match instruction.flow_control() {
            FlowControl::ConditionalBranch if depends => {
                let mut near = reachable(instruction.ip() as usize, |_| false).take(NEAR_BRANCH);
                let repeats = near.any(|other| other.ip() == code as u64);
                return if repeats { LoadUse::Loop } else { LoadUse::Branch };
            }
            // A switch, or a value that the caller may test.
            FlowControl::IndirectBranch => return LoadUse::Branch,
            FlowControl::Return if dependents.registers.contains(&Register::RAX) => {
                return LoadUse::Branch;
            }
            FlowControl::Call | FlowControl::IndirectCall => {
                dependents.call();
                may_be_the_load = false;
            }
            FlowControl::UnconditionalBranch => at = instruction.near_branch_target() as usize,
            FlowControl::Next | FlowControl::ConditionalBranch => {}
            _ => break,
        }
    }
    LoadUse::Data
}

/// Where a jump or a call goes, past a stub of the procedure linkage table.
fn destination(instruction: &Instruction) -> Option<usize> {
    let through_slot = |instruction: &Instruction| {
        instruction.is_ip_rel_memory_operand().then_some(())?;
        let slot = bytes_at(instruction.ip_rel_memory_address() as usize, 8)?;
        Some(usize::from_le_bytes(slot.try_into().ok()?))
    };
    let target = match instruction.flow_control() {
        FlowControl::IndirectBranch | FlowControl::IndirectCall => {
            return through_slot(instruction);
        }
        _ => Some(instruction.near_branch_target() as usize).filter(|&target| target != 0)?,
    };
    let first = reachable(target, |_| true).find(|first| first.mnemonic() != Mnemonic::Endbr64)?;
    let is_stub = first.flow_control() == FlowControl::IndirectBranch;
    if is_stub { through_slot(&first) } else { Some(target) }
}

/// If the call that returns to `address` did not call `routine`, but a function that jumps to it: the ends of those jumps.
pub fn tail_calls(address: usize, routine: usize) -> Vec<usize> {
    const SEARCHED: usize = 4096;
    let call = [5, 6].into_iter().find_map(|len| {
        let is_call = |call: &Instruction| call.mnemonic() == Mnemonic::Call && call.len() == len;
        decode(address - len).filter(is_call)
    });
    let Some(callee) = call.as_ref().and_then(destination).filter(|&callee| callee != routine)
    else {
        return Vec::new();
    };
    let is_tail_call = |jump: &Instruction| {
        jump.mnemonic() != Mnemonic::Call && destination(jump) == Some(routine)
    };
    let jumps = reachable(callee, is_tail_call).take(SEARCHED).filter(is_tail_call);
    jumps.map(|jump| jump.next_ip() as usize).collect()
}
