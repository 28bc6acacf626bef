//! Teams and their blocking collectives.

use farside::{Array, ErrorKind, Job, Result, Slice, Team, nonblocking, op, test};

/// Team sizes for which collectives use one level, and one that needs two levels with a short last
/// block.
const SIZES: [usize; 4] = [1, 2, 5, 19];

/// Composes maps `x -> ax + b`, which is associative and not commutative.
fn compose([a, b]: [u64; 2], [c, d]: [u64; 2]) -> [u64; 2] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn element(rank: usize, index: usize) -> [u64; 2] {
    [2 * rank as u64 + 3, (rank * 1000 + index) as u64]
}

fn filled<'j>(job: &'j Job, rank: usize, len: usize) -> Result<Array<'j, [u64; 2]>> {
    let mut array = job.array(len)?;
    job.local(&mut array, |all| (0..len).for_each(|i| all[i] = element(rank, i)))?;
    Ok(array)
}

fn check_movement(job: &Job, team: &Team, len: usize) -> Result<()> {
    let (rank, size, most) = (team.rank(), team.size(), job.pes() * len * 3);
    let (source, dest) = (filled(job, rank, most)?, job.array(most)?);
    let check = |expected: Vec<[u64; 2]>, stride| {
        let got = dest.own().to_vec().into_iter().step_by(stride).take(expected.len());
        assert_eq!(got.collect::<Vec<_>>(), expected);
        team.barrier()
    };
    let of_all = |part: &dyn Fn(usize) -> Vec<usize>| {
        (0..size).flat_map(|r| part(r).into_iter().map(move |i| element(r, i))).collect()
    };
    team.broadcast(dest.slice(..len), source.slice(..len), size - 1)?;
    check((0..len).map(|i| element(size - 1, i)).collect(), 1)?;
    team.fcollect(dest.slice(..len * size), source.slice(..len))?;
    check(of_all(&|_| (0..len).collect()), 1)?;
    let total = team.collect(&dest, source.slice(..len * (rank % 3)))?;
    assert_eq!(total, (0..size).map(|r| len * (r % 3)).sum());
    check(of_all(&|r| (0..len * (r % 3)).collect()), 1)?;
    team.alltoall(dest.slice(..len * size), source.slice(..len * size))?;
    check(of_all(&|_| (rank * len..(rank + 1) * len).collect()), 1)?;
    team.alltoall_strided(dest.slice(..len * size * 3), 3, source.slice(..len * size * 2), 2)?;
    check(of_all(&|_| (rank * len..(rank + 1) * len).map(|i| 2 * i).collect()), 3)
}

fn check_reductions(job: &Job, team: &Team, len: usize) -> Result<()> {
    let rank = team.rank();
    let of = |ranks, i| (0..ranks).map(|r| element(r, i)).reduce(compose).unwrap_or([0; 2]);
    let expected = |ranks| (0..len).map(|i| of(ranks, i)).collect::<Vec<_>>();
    let (source, dest) = (filled(job, rank, len)?, [job.array(len)?, job.array(len)?]);
    team.inclusive_scan(&dest[0], &source, compose)?;
    team.exclusive_scan(&dest[1], &source, compose)?;
    team.reduce(&source, &source, compose)?;
    assert_eq!(dest.map(|dest| dest.own().to_vec()), [expected(rank + 1), expected(rank)]);
    assert_eq!(source.own().to_vec(), expected(team.size()));

    let mine = element(rank, len);
    assert_eq!(team.reduce_value(mine, compose)?, of(team.size(), len));
    assert_eq!(team.inclusive_scan_value(mine, compose)?, of(rank + 1, len));
    assert_eq!(team.exclusive_scan_value(mine, compose)?, of(rank, len));
    assert_eq!(team.broadcast_value([mine; 4], 0)?, [element(0, len); 4]);
    Ok(())
}

#[test]
fn every_collective_gives_the_right_result_in_rank_order() {
    for pes in SIZES {
        test(pes, |job| {
            let (row, column) = job.world().split_2d(3)?;
            for team in [job.world(), job.node(), &row, &column] {
                for len in [0, 1, 6, 8, 301] {
                    check_movement(job, team, len)?;
                    check_reductions(job, team, len)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn dest_may_overlap_source() {
    const LEN: usize = 3000;
    type Part<'a> = Slice<'a, [u64; 2]>;
    test(3, |job| {
        let (world, me) = (job.world(), job.pe());
        let gathered = |from: usize| -> Vec<_> {
            (0..3).flat_map(|pe| (from..from + LEN).map(move |i| element(pe, i))).collect()
        };
        for (to, from) in [(0, 0), (1, 0), (0, 1)] {
            let check = |call: &dyn Fn(Part, Part) -> Result<()>, expected: Vec<_>| {
                let array = filled(job, me, 3 * LEN + 1)?;
                call(array.slice(to..to + 3 * LEN), array.slice(from..from + 3 * LEN))?;
                assert!(array.own().to_vec()[to..][..3 * LEN] == expected, "{to} from {from}");
                Ok(())
            };
            let total = |i| (0..3).map(|pe| element(pe, from + i)).reduce(compose).unwrap();
            check(
                &|dest, source| world.reduce(dest, source, compose),
                (0..3 * LEN).map(total).collect(),
            )?;
            check(&|dest, source| world.alltoall(dest, source), gathered(from + me * LEN))?;
            check(&|dest, source| world.fcollect(dest, source.slice(..LEN)), gathered(from))?;
            check(
                &|dest, source| nonblocking(|scope| scope.alltoall(world, dest, source).wait()),
                gathered(from + me * LEN),
            )?;
        }
        // Only PE 0 has an overlap. Within a node its peers write to it too early, and every PE
        // gets an error.
        let (dest, other) = (filled(job, me, 3 * LEN)?, filled(job, me, 3 * LEN)?);
        let outcome = world.alltoall(&dest, if me == 0 { &dest } else { &other });
        if job.node().size() == 3 {
            assert!(outcome.unwrap_err().to_string().contains("dest overlaps source"));
        } else {
            assert!(outcome.is_ok() && dest.own().to_vec() == gathered(me * LEN));
        }
        world.barrier()
    });
}

#[test]
fn a_barrier_completes_a_shared_context() {
    test(2, |job| {
        let (context, words) = (job.world().context()?, job.array::<u64>(64)?);
        // `--reorder` and `--check` hold a program to the standard.
        let is_strict = ["FARSIDE_REORDER", "FARSIDE_CHECK"]
            .iter()
            .any(|name| std::env::var_os(name).is_some());
        for round in 1..50 {
            (0..64).for_each(|index| context.on(&words, 1 - job.pe()).at(index).put(round));
            if is_strict {
                context.quiet();
            }
            job.barrier()?;
            assert_eq!(words.own().at(63).get(), round);
            job.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn the_built_in_operators() {
    test(3, |job| {
        let (world, me) = (job.world(), job.pe());
        assert_eq!(world.reduce_value(200u8, op::sum)?, 88);
        assert_eq!(world.reduce_value(me as f32 + 2.0, op::product)?, 24.0);
        assert_eq!(world.reduce_value([f64::NAN, 2.0, 1.0][me], op::min)?, 1.0);
        assert_eq!(world.reduce_value(-(me as i16) - 1, op::max)?, -1);
        let bits = [0b0111, 0b0110, 0b1100][me];
        let all = [op::and, op::or, op::xor].map(|op| world.reduce_value(bits, op).unwrap());
        assert_eq!(all, [0b0100, 0b1111, 0b1101]);
        Ok(())
    });
}

#[test]
fn threads_run_collectives_on_their_own_teams() {
    test(3, |job| {
        let teams = [job.world().split_2d(3)?.0, job.world().split_2d(3)?.0];
        std::thread::scope(|threads| {
            for (step, team) in (1..).zip(teams) {
                threads.spawn(move || {
                    (0..500).for_each(|i| {
                        assert_eq!(team.reduce_value(i * step, op::sum).unwrap(), 3 * i * step)
                    });
                });
            }
        });
        Ok(())
    });
}

#[test]
fn teams_run_out_on_every_pe_and_dropped_ones_come_back() {
    test(3, |job| {
        let split = || job.world().split_strided(0, 1, 3);
        for _ in 0..3 {
            let teams: Vec<_> = std::iter::from_fn(|| split().ok()).collect();
            assert_eq!((teams.len(), split().unwrap_err().kind()), (1022, ErrorKind::Limit));
            teams.iter().flatten().try_for_each(Team::sync)?;
        }
        Ok(())
    });
}

#[test]
fn impossible_arguments_are_errors() {
    test(2, |job| {
        let (world, array) = (job.world(), job.array::<u8>(3)?);
        let errors = [
            world.split_strided(1, 1, 2).unwrap_err(),
            world.split_strided(usize::MAX, 1, usize::MAX).unwrap_err(),
            world.split_2d(0).unwrap_err(),
            world.collect(&array, array.slice(..2)).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput));
        assert!(errors[3].to_string().ends_with("dest has room for 3 bytes, but the PEs bring 4"));
        Ok(())
    });
}
