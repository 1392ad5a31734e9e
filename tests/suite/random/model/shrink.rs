//! Makes a failing sequence as short and plain as it can be.

use super::operation::*;

pub fn shrink(
    mut sequence: Vec<Operation>,
    still_fails: impl Fn(&[Operation]) -> bool,
) -> Vec<Operation> {
    while let Some(smaller) = smaller_sequences(&sequence)
        .into_iter()
        .find(|smaller| still_fails(smaller))
    {
        sequence = smaller;
    }
    sequence
}

fn smaller_sequences(sequence: &[Operation]) -> Vec<Vec<Operation>> {
    let mut smaller = each_without_one(sequence);
    for (index, operation) in sequence.iter().enumerate() {
        for plainer in plainer_operations(operation) {
            let mut changed = sequence.to_vec();
            changed[index] = plainer;
            smaller.push(changed);
        }
    }
    smaller
}

fn plainer_operations(operation: &Operation) -> Vec<Operation> {
    let mut plainer = Vec::new();
    match operation {
        Operation::Run(command, manner) => {
            if *manner != Manner::Once {
                plainer.push(Operation::Run(command.clone(), Manner::Once));
            }
            for flags in each_without_one(command.flags()) {
                plainer.push(Operation::Run(Command::Install(flags), *manner));
            }
        }
        Operation::Symlink(place, content) => plainer.push(Operation::Write(*place, *content)),
        Operation::Watch(flags, operations) => {
            plainer.push(Operation::Run(
                Command::Install(flags.clone()),
                Manner::Once,
            ));
            for operations in smaller_sequences(operations) {
                plainer.push(Operation::Watch(flags.clone(), operations));
            }
        }
        _ => {}
    }
    plainer
}

fn each_without_one<T: Clone>(items: &[T]) -> Vec<Vec<T>> {
    (0..items.len())
        .rev()
        .map(|index| [&items[..index], &items[index + 1..]].concat())
        .collect()
}
