//! PE numbers, and the sets of PEs that describe nodes, teams and active sets.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// A PE's number in the world team. Its number in any other team is a *rank*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pe(pub usize);

impl fmt::Display for Pe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PE {}", self.0)
    }
}

/// Names ascending PEs in a few words, as in "each of PE 0 to PE 7, PE 9".
pub fn name_pes(mut pes: &[usize]) -> String {
    const RUNS: usize = 4;
    let (each, mut parts) = (if pes.len() > 1 { "each of " } else { "" }, Vec::new());
    while let [first, rest @ ..] = pes
        && parts.len() < RUNS
    {
        let step = rest.first().map_or(1, |second| second - first);
        let len = 1 + pes.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
        let (text, len) = match (step, len) {
            (1, 3..) => (format!("PE {first} to PE {}", pes[len - 1]), len),
            (_, 4..) => (format!("PE {first} to PE {} in steps of {step}", pes[len - 1]), len),
            _ => (format!("PE {first}"), 1),
        };
        parts.push(text);
        pes = &pes[len..];
    }
    let more = if pes.is_empty() { String::new() } else { format!(" and {} more", pes.len()) };
    format!("{each}{}{more}", parts.join(", "))
}

/// The PEs that share a node's memory: `len` PEs from `first` on, in blocks of `block` consecutive ones that start
/// `period` apart. That describes a launcher's block, cyclic and block-cyclic placements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Node {
    first: u32,
    block: u32,
    /// 0 if there is only one block.
    period: u32,
    len: u32,
}

impl Node {
    /// A node of consecutive PEs.
    pub const fn consecutive(pes: Range<usize>) -> Self {
        let len = (pes.end - pes.start) as u32;
        Self { first: pes.start as u32, block: len, period: 0, len }
    }

    /// The node with these fields, if they describe one. The last block may be short.
    pub fn dealt(first: u32, block: u32, period: u32, len: u32) -> Option<Self> {
        match len {
            0 => None,
            _ if len <= block || block == period => {
                Some(Self { first, block: len, period: 0, len })
            }
            _ => (1..period).contains(&block).then_some(Self { first, block, period, len }),
        }
    }

    /// The arguments of [`Self::dealt`].
    pub fn fields(self) -> [u32; 4] {
        [self.first, self.block, self.period, self.len]
    }

    /// The number of PEs.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The PE with the lowest number.
    #[inline(always)]
    pub fn first(self) -> Pe {
        Pe(self.first as usize)
    }

    /// The PE at an index that is below the size.
    #[inline(always)]
    pub fn pe(self, index: usize) -> Pe {
        let block = self.block.max(1) as usize;
        Pe(self.first as usize + index / block * self.period as usize + index % block)
    }

    /// The PEs, in ascending order.
    pub fn pes(self) -> impl Iterator<Item = Pe> {
        (0..self.size()).map(move |index| self.pe(index))
    }

    /// The index of `pe`, if it is on the node.
    #[inline(always)]
    pub fn index_of(self, pe: Pe) -> Option<usize> {
        let distance = pe.0.wrapping_sub(self.first as usize);
        if distance < self.block as usize { Some(distance) } else { self.later_index(distance) }
    }

    /// The index of the PE at this distance from the first, which is past the first block.
    #[cold]
    #[inline(always)]
    fn later_index(self, distance: usize) -> Option<usize> {
        let distance = u32::try_from(distance).ok()?;
        let (turn, skip) = (distance.checked_div(self.period)?, distance % self.period);
        let index = turn * self.block + skip;
        (skip < self.block && index < self.len).then_some(index as usize)
    }
}

/// The PEs `start + rank * stride`, for each rank below `size`. All are distinct and in the job.
///
/// No stride describes a node of several long blocks, or most teams of a split by colour. In such a set and in its subsets, `start` and
/// `stride` count the PEs of `within` and not the job's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeSet {
    start: u32,
    stride: i32,
    size: u32,
    /// `size`, or 0 if the set counts the PEs of `within`.
    strided: u32,
    within: Superset,
}

/// The PEs that a [`PeSet`] picks its members from, if it does not pick them from the whole job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Superset {
    Node(Node),
    List(Arc<PeList>),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct PeList {
    pes: Box<[u32]>,
    /// The indices of `pes`, in the order of the PEs' numbers.
    sorted: Box<[u32]>,
}

impl PeSet {
    /// Every PE of a job of `size`, in order.
    #[inline(always)]
    pub const fn world(size: usize) -> Self {
        let size = size as u32;
        Self {
            start: 0,
            stride: 1,
            size,
            strided: size,
            within: Superset::Node(Node::consecutive(0..0)),
        }
    }

    /// These PEs, in this order. They are distinct, and there is at least one.
    pub fn listed(pes: &[Pe]) -> Self {
        let step = |pair: &[Pe]| pair[1].0 as i32 - pair[0].0 as i32;
        let (all, stride) = (Self::world(pes.len()), pes.windows(2).next().map_or(1, step));
        if pes.windows(2).all(|pair| step(pair) == stride) {
            return Self { start: pes[0].0 as u32, stride, ..all };
        }
        let mut sorted: Box<[u32]> = (0..all.size).collect();
        sorted.sort_unstable_by_key(|&index| pes[index as usize]);
        let list = PeList { pes: pes.iter().map(|pe| pe.0 as u32).collect(), sorted };
        Self { strided: 0, within: Superset::List(list.into()), ..all }
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.size as usize
    }

    #[inline(always)]
    fn position(&self, rank: usize) -> usize {
        self.start.wrapping_add_signed((rank as i32).wrapping_mul(self.stride)) as usize
    }

    /// Like [`Self::get`], for a fast path. It finds no member of a set that a stride cannot describe.
    #[inline(always)]
    pub fn get_strided(&self, rank: usize) -> Option<Pe> {
        (rank < self.strided as usize).then(|| Pe(self.position(rank)))
    }

    #[cold]
    #[inline(always)]
    fn get_within(&self, rank: usize) -> Option<Pe> {
        (rank < self.size()).then(|| match &self.within {
            Superset::Node(node) => node.pe(self.position(rank)),
            Superset::List(list) => Pe(list.pes[self.position(rank)] as usize),
        })
    }

    /// The member of this rank, if there is one.
    #[inline]
    pub fn get(&self, rank: usize) -> Option<Pe> {
        match self.get_strided(rank) {
            None => self.get_within(rank),
            pe => pe,
        }
    }

    /// The member of a rank that is known to exist.
    #[inline]
    pub fn pe(&self, rank: usize) -> Pe {
        self.get(rank).expect("the rank is below the size")
    }

    /// The rank of `pe`, if it is a member.
    pub fn rank_of(&self, pe: Pe) -> Option<usize> {
        let position = match &self.within {
            _ if self.strided > 0 => pe.0,
            Superset::Node(node) => node.index_of(pe)?,
            Superset::List(list) => {
                let pe_at = |&index: &u32| list.pes[index as usize] as usize;
                list.sorted[list.sorted.binary_search_by_key(&pe.0, pe_at).ok()?] as usize
            }
        };
        let (distance, stride) = (position as isize - self.start as isize, self.stride as isize);
        let rank = usize::try_from(distance / stride).ok()?;
        (distance % stride == 0 && rank < self.size()).then_some(rank)
    }

    /// The members of ranks `start + i * stride` for `i` below `size`. `None` if that set is empty,
    /// repeats a rank, or includes a rank that does not exist.
    pub fn subset(&self, start: isize, stride: isize, size: isize) -> Option<Self> {
        let stride = if size == 1 { 1 } else { stride };
        if size < 1 || stride == 0 {
            return None;
        }
        self.get(start.checked_add(stride.checked_mul(size - 1)?)? as usize)?;
        self.get(start as usize)?;
        Some(Self {
            start: self.position(start as usize) as u32,
            stride: stride as i32 * self.stride,
            size: size as u32,
            strided: self.strided.min(size as u32),
            within: self.within.clone(),
        })
    }
}

impl From<Node> for PeSet {
    #[inline(always)]
    fn from(node: Node) -> Self {
        let all = Self::world(node.size());
        match node {
            Node { period: 0, .. } => Self { start: node.first, ..all },
            Node { block: 1, .. } => Self { start: node.first, stride: node.period as i32, ..all },
            _ => Self { strided: 0, within: Superset::Node(node), ..all },
        }
    }
}

/// Where a PE is in its job: its number, its node, and the job's size.
#[derive(Clone, Copy, Debug)]
pub struct Locality {
    me: u32,
    /// This PE's index on the node.
    index: u32,
    node: Node,
    /// The length of the node's first block, or 0 if the job is inspected. The program then reaches no PE with
    /// plain loads and stores, since every operation must go through a stream.
    direct: u32,
    size: u32,
}

impl Locality {
    /// A locality in which every PE number counts as on-node.
    pub const EVERYWHERE: Self = Self {
        me: 0,
        index: 0,
        node: Node::consecutive(0..u32::MAX as usize),
        direct: u32::MAX,
        size: u32::MAX,
    };

    /// A locality in which no PE counts as on-node, or as this PE.
    pub(crate) const NOWHERE: Self =
        Self { me: u32::MAX, node: Node::consecutive(0..0), direct: 0, ..Self::EVERYWHERE };

    /// The locality of `me`, which is in a `node` of consecutive PEs, in a job of `size` PEs.
    pub fn new(me: Pe, node: Range<usize>, size: usize) -> Self {
        Self::on(me, Node::consecutive(node), size)
    }

    /// The same for any node.
    pub fn on(me: Pe, node: Node, size: usize) -> Self {
        let index = node.index_of(me).expect("a PE is on its own node") as u32;
        Self { me: me.0 as u32, index, node, direct: node.block, size: size as u32 }
    }

    /// The only PE of a job.
    pub fn alone() -> Self {
        Self::new(Pe(0), 0..1, 1)
    }

    /// This PE.
    #[inline(always)]
    pub fn me(self) -> Pe {
        Pe(self.me as usize)
    }

    /// All PEs.
    #[inline(always)]
    pub fn world(self) -> PeSet {
        PeSet::world(self.size as usize)
    }

    /// The PEs of the node, in ascending order.
    #[inline(always)]
    pub fn node(self) -> PeSet {
        self.node.into()
    }

    /// This PE's index among the PEs of the node.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The index of `pe` among the PEs of the node, or `None` if it is off-node.
    #[inline(always)]
    pub fn index_of(self, pe: Pe) -> Option<usize> {
        self.node.index_of(pe)
    }

    /// Like [`Self::index_of`], if the program's operations on `pe` are plain loads and stores.
    #[inline(always)]
    pub fn direct_index(self, pe: Pe) -> Option<usize> {
        let distance = pe.0.wrapping_sub(self.node.first as usize);
        if distance < self.direct as usize {
            return Some(distance);
        }
        self.node.later_index(distance).filter(|_| self.direct != 0)
    }

    /// Whether `pe` is on the node.
    #[inline(always)]
    pub fn has(self, pe: Pe) -> bool {
        self.index_of(pe).is_some()
    }

    /// Whether all the `members` are on the node.
    pub fn has_all(self, members: &PeSet) -> bool {
        let (has, last) = (|rank| self.has(members.pe(rank)), members.size() - 1);
        let ends_decide = self.node.period == 0 && matches!(members.within, Superset::Node(_));
        has(0) && has(last) && (ends_decide || (1..last).all(has))
    }

    /// Whether the job has no other node.
    pub fn is_single_node(self) -> bool {
        self.node.len == self.size
    }

    /// The same PE, with the whole job as its node.
    pub fn widened(self) -> Self {
        let node = Node::consecutive(0..self.size as usize);
        Self { index: self.me, node, direct: self.size, ..self }
    }

    /// The same PE in an inspected job, where the program reaches no PE directly.
    pub fn inspected(self) -> Self {
        Self { direct: 0, ..self }
    }

    /// Whether the program's operations on `pe` are plain loads and stores.
    #[inline(always)]
    pub fn is_direct(self, pe: Pe) -> bool {
        self.direct_index(pe).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A random node, and the list of its PEs.
    fn random_node(random: &mut fastrand::Rng) -> (Node, Vec<Pe>) {
        let (first, block, len) = (random.u32(..3), random.u32(1..5), random.u32(1..40));
        let period = block + random.u32(..4);
        let pes = (first..).filter(|pe| (pe - first) % period < block).take(len as usize);
        (Node::dealt(first, block, period, len).unwrap(), pes.map(|pe| Pe(pe as usize)).collect())
    }

    #[test]
    fn a_locality_finds_the_pes_of_a_dealt_node() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let (node, list) = random_node(&mut random);
            let index = random.usize(..list.len());
            let locality = Locality::on(list[index], node, 200);
            assert_eq!((locality.index(), node.pes().collect::<Vec<_>>()), (index, list.clone()));
            for pe in (0..200).chain([1 << 32, usize::MAX]).map(Pe) {
                let expected = list.iter().position(|&other| other == pe);
                assert_eq!([locality.index_of(pe), locality.direct_index(pe)], [expected; 2]);
                assert!(!locality.inspected().is_direct(pe));
            }
            let team = locality.world().subset(list[0].0 as isize, random.isize(1..9), 3).unwrap();
            assert_eq!(locality.has_all(&team), (0..3).all(|rank| list.contains(&team.pe(rank))));
        }
    }

    #[test]
    fn nested_subsets_match_lists() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (node, mut list) = random_node(&mut random);
            let mut set = PeSet::from(node);
            if random.bool() {
                random.shuffle(&mut list);
                set = PeSet::listed(&list);
            }
            let locality = Locality::new(Pe(0), 0..random.usize(1..100), 200);
            for _ in 0..6 {
                let (start, stride, size) =
                    (random.isize(-1..20), random.isize(-4..5), random.isize(-1..8));
                let expected: Option<Vec<Pe>> = (0..size)
                    .map(|i| list.get((start + i * stride) as usize).copied())
                    .collect::<Option<_>>()
                    .filter(|_| size == 1 || (size > 1 && stride != 0));
                let subset = set.subset(start, stride, size);
                assert_eq!(
                    subset.as_ref().map(|s| (0..s.size()).map(|r| s.pe(r)).collect()),
                    expected
                );
                if let (Some(subset), Some(expected)) = (subset, expected) {
                    (set, list) = (subset, expected);
                }
                assert_eq!(locality.has_all(&set), list.iter().all(|&pe| locality.has(pe)));
                for pe in (0..170).map(Pe) {
                    assert_eq!(set.rank_of(pe), list.iter().position(|&p| p == pe));
                }
            }
        }
    }
}
