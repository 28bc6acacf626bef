//! Collectives on ordinary slices, teams from a split by colour, and the request of one get.

use farside::{ErrorKind, Team, op, test};

/// Composes two maps `x -> a * x + b`, which is associative but not commutative.
fn compose([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn elements(rank: usize, len: usize) -> Vec<[u32; 2]> {
    (0..len).map(|index| [(2 * rank + 3) as u32, (index + 7 * rank) as u32]).collect()
}

/// Checks every collective on slices of about `len` elements.
fn check_collectives(team: &Team, len: usize) -> farside::Result<()> {
    let (me, size) = (team.rank(), team.size());
    let folded = |ranks: usize| {
        let combine = |left: Vec<_>, right| {
            left.into_iter().zip(right).map(|(left, right)| compose(left, right)).collect()
        };
        (0..ranks).map(|rank| elements(rank, len)).reduce(combine).unwrap_or(vec![[0; 2]; len])
    };
    let mut got = [(); 4].map(|()| elements(me, len));
    team.reduce_slice(&mut got[0], compose)?;
    team.inclusive_scan_slice(&mut got[1], compose)?;
    team.exclusive_scan_slice(&mut got[2], compose)?;
    team.broadcast_slice(&mut got[3], size / 2)?;
    assert!(got == [folded(size), folded(me + 1), folded(me), elements(size / 2, len)]);

    let part = |from: usize, to: usize| elements(from * size + to, (from + 2 * to) % 3 * len / 2);
    assert!(
        team.collect_slice(&part(me, 0))?
            == (0..size).flat_map(|rank| part(rank, 0)).collect::<Vec<_>>()
    );
    assert_eq!(team.collect_value(me as u8)?, (0..size as u8).collect::<Vec<_>>());
    let parts: Vec<_> = (0..size).map(|rank| part(me, rank)).collect();
    assert!(team.alltoallv(&parts)? == (0..size).map(|rank| part(rank, me)).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn ordinary_slices_are_combined_in_rank_order() {
    for pes in [1, 2, 7] {
        // The window is reused, grows, and is made for one call.
        let lens: &[_] = if pes == 2 { &[3, 20_000, 600_000, 0, 5] } else { &[3, 0, 9000] };
        test(pes, |job| lens.iter().try_for_each(|&len| check_collectives(job.world(), len)));
    }
}

#[test]
fn slices_of_different_lengths_or_types_are_an_error() {
    test(2, |job| {
        let error = job
            .world()
            .split_by_color(Some(0), 0)?
            .unwrap()
            .reduce_slice(&mut vec![1; 1 + job.pe()], op::sum);
        assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfStep);
        let team = job.world().split_by_color(Some(0), 0)?.unwrap();
        let error = if job.pe() == 0 {
            team.broadcast_slice(&mut [0u8; 8], 0)
        } else {
            team.broadcast_slice(&mut [0u64], 0)
        };
        assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfStep);
        Ok(())
    });
}

#[test]
fn a_split_by_color_makes_teams_of_any_members_in_any_order() {
    const PES: usize = 7;
    test(PES, |job| {
        let (array, mut random) = (job.array::<usize>(2 * PES + 500)?, fastrand::Rng::with_seed(4));
        for _ in 0..6 {
            let choices = [(); PES].map(|()| {
                ((random.u8(..8) > 0).then(|| random.usize(..2) << 40), random.usize(..5))
            });
            let (color, key) = choices[job.pe()];
            let team = job.world().split_by_color(color, key)?;
            assert_eq!(team.is_some(), color.is_some());
            if let Some(team) = team {
                let mut pes: Vec<_> = (0..PES).filter(|&pe| choices[pe].0 == color).collect();
                pes.sort_by_key(|&pe| choices[pe].1);
                assert!(
                    (0..PES)
                        .all(|pe| team.rank_of(pe) == pes.iter().position(|&member| member == pe))
                );
                assert_eq!(team.collect_value(job.pe())?, pes);
                check_collectives(&team, 10)?;

                let (first, rest) = (array.slice(..1), array.slice(PES..));
                rest.own().put(0, &vec![job.pe(); rest.len()]);
                team.barrier()?;
                team.fcollect(array.slice(..pes.len()), rest.slice(..1))?;
                team.reduce(rest, rest, op::sum)?;
                assert_eq!(
                    (array.slice(..pes.len()).own().to_vec(), rest.own().at(499).get()),
                    (pes.clone(), pes.iter().sum())
                );
                let reversed = team.split_strided(pes.len() - 1, -1, pes.len())?.unwrap();
                assert_eq!(
                    farside::nonblocking(|scope| scope
                        .broadcast_value(&reversed, job.pe(), 0)
                        .wait())?,
                    pes[pes.len() - 1]
                );

                // A context outlives its team.
                let (context, rank) = (team.context()?, team.rank());
                drop(team);
                context.on(first, (rank + 1) % pes.len()).at(0).put(job.pe());
                context.quiet();
                reversed.barrier()?;
                assert_eq!(first.own().at(0).get(), pes[(rank + pes.len() - 1) % pes.len()]);
            }
            job.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_request_gives_its_buffer_back_before_the_scope_ends() {
    const LEN: usize = 40_000;
    test(3, |job| {
        let (table, private) = (job.array::<usize>(LEN)?, job.context().private()?);
        table.own().put(0, &vec![job.pe() + 1; LEN]);
        job.barrier()?;
        let mut buffers: Vec<_> =
            (0..6).map(|index| vec![0; if index < 3 { 5 } else { LEN }]).collect();
        farside::nonblocking(|scope| {
            let source = |index: usize| {
                if index.is_multiple_of(2) {
                    table.on(index % 3)
                } else {
                    private.on(&table, index % 3)
                }
            };
            let requests: Vec<_> = (0..)
                .zip(&mut buffers)
                .map(|(index, dest)| scope.get_with_request(source(index), 0, dest))
                .collect();
            for (index, request) in requests.into_iter().enumerate().rev() {
                while index < 4 && !request.test() {}
                assert!(request.wait().iter().all(|&value| value == index % 3 + 1));
            }
            Ok(())
        })?;
        job.barrier()
    });
}
