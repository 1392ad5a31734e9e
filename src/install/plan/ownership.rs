//! Ownership, as one table. What is wanted at a path, whose the path is, and what stands there
//! give the step, where the displaced file is kept, and whose the path is afterwards.
//!
//! `tests/golden/` shows each row at work.

use crate::state::{BackupKind, Claim, Entry};

/// Where a file goes that no row has foreseen, such as one that is written during our change.
pub const UNFORESEEN_BACKUP: BackupKind = BackupKind::Later;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Want {
    /// Our file, as declared.
    Declared,
    /// Our plugin, unless another installer's working copy is there.
    Shared,
    /// No stale config.
    Retired {
        /// It had this name before our first publication in its conf dir.
        is_old: bool,
        /// This is that publication, or the first with a conflist.
        is_first_publication: bool,
    },
    /// No plugin, since `remove` names it.
    Absent {
        /// It has come while the rule was in force.
        is_drift: bool,
    },
    /// What we wrote and no longer declare may stay.
    Left,
    /// Nothing, while the original stays saved.
    Removed,
    /// The original from this backup, which may be that nothing was there.
    Back(BackupKind),
    /// The same, unless somebody else has put a file there since.
    BackIfOurs(BackupKind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(test, derive(strum::EnumIter))]
pub enum Holder {
    /// We owe the path nothing.
    Foreign,
    /// We wrote it or keep it empty, and anything else there is drift.
    Guarded,
    /// We wrote it, and another program may take it over.
    Unguarded,
    /// We have left it, and still owe it an original.
    Vacated,
    /// We once took it, and the record is lost. What stands there is most likely ours.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(test, derive(strum::EnumIter))]
pub enum FoundAtPath {
    Nothing,
    /// What we wrote, and it is what is wanted.
    Ours,
    /// What we wrote, but something else is wanted.
    Outdated,
    /// What is wanted, though we did not write it.
    Equal,
    /// Another installer's working copy.
    Usable,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnershipRule {
    pub name: &'static str,
    pub act: Act,
    /// Where what was found is noted. `--restore` gives back only the first backup.
    pub saved: Option<BackupKind>,
    pub then: Then,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Act {
    Keep,
    /// Puts our file there.
    Write,
    Retire,
    /// Puts the original there, or else takes the file out.
    Withdraw,
}

/// The claim afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Then {
    Same,
    Mine,
    Leftover,
    /// Not ours, but we still hold an original for it.
    Owed,
    /// This backup is let go.
    Settled(BackupKind),
}

#[rustfmt::skip]
pub fn rule(want: Want, holder: Holder, found: FoundAtPath) -> OwnershipRule {
    use {Act::*, BackupKind::*, FoundAtPath::*, Holder::*, Then::*, Want::*};

    let (name, act, saved, then) = match (want, holder, found) {
        // Another installer's copy of a shared plugin is as good as ours. One that cannot run is
        // not wanted back.
        (Shared, _, Usable)                   => ("yield",         Keep,  None,          Same),
        (Shared, Foreign, Equal)              => ("share",         Keep,  None,          Same),
        (Shared, Unguarded, Other)            => ("mend-shared",   Write, Some(Later),   Mine),

        (Declared | Shared, _, _) => match (holder, found) {
            (_, Ours)                         => ("in-place",      Keep,  None,          Mine),
            (_, Outdated)                     => ("update",        Write, None,          Mine),
            // A file that is right already is saved too, so that uninstalling leaves it there.
            (Foreign, Nothing)                => ("create",        Write, Some(First),   Mine),
            (Foreign, Equal)                  => ("adopt",         Keep,  Some(First),   Mine),
            (Foreign, Usable | Other)         => ("displace",      Write, Some(First),   Mine),
            (Guarded | Lost, Equal)           => ("accept",        Keep,  None,          Mine),
            (Guarded | Lost, Usable | Other)  => ("repair",        Write, Some(Later),   Mine),
            // Whoever wrote it while we did not guard the path is owed it back.
            (Unguarded | Vacated, Equal)      => ("adopt-again",   Keep,  Some(Retaken), Mine),
            (Unguarded | Vacated, Usable | Other)
                                              => ("retake",        Write, Some(Retaken), Mine),
            (Vacated, Nothing)                => ("return",        Write, Some(Retaken), Mine),
            (_, Nothing)                      => ("put-back",      Write, None,          Mine),
        },

        // `--restore` brings back only what was there before our first publication.
        (Retired { is_old, is_first_publication }, _, _) => match (holder, found) {
            (_, Ours | Outdated)              => ("retire-ours",   Retire, None,          Owed),
            (Guarded, _)                      => ("retire-drift",  Retire, Some(Later),   Owed),
            (Foreign, _) if is_old            => ("retire-old",    Retire, Some(First),   Owed),
            _ if is_first_publication         => ("retire-again",  Retire, Some(Retaken), Owed),
            _                                 => ("retire-new",    Retire, Some(Later),   Same),
        },

        // What keeps coming back goes where there is a cap, and pushes out no original.
        (Absent { is_drift }, _, _) => match (holder, found) {
            (_, Nothing | Ours | Outdated)    => ("clear-ours",    Withdraw, None,          Owed),
            (Guarded | Lost, _)               => ("clear-drift",   Withdraw, Some(Later),   Owed),
            _ if is_drift                     => ("clear-new",     Withdraw, Some(Later),   Same),
            (Foreign, _)                      => ("clear",         Withdraw, Some(First),   Owed),
            (Unguarded | Vacated, _)          => ("clear-again",   Withdraw, Some(Retaken), Owed),
        },

        (Left, _, _)                          => ("leave",         Keep,     None,        Leftover),
        (Removed, _, Nothing | Ours | Outdated)
                                              => ("remove",        Withdraw, None,        Owed),
        (Removed, _, _)                       => ("remove-drift",  Withdraw, Some(Later), Owed),
        (BackIfOurs(_), _, Equal | Usable | Other)
                                              => ("let-be",        Keep,     None,        Owed),
        (Back(from) | BackIfOurs(from), _, _) => match found {
            Ours | Equal                      => ("is-back",       Keep,     None,        Settled(from)),
            Nothing | Outdated                => ("give-back",     Withdraw, None,        Settled(from)),
            Usable | Other                    => ("force-back",    Withdraw, Some(Later), Settled(from)),
        },
    };
    OwnershipRule { name, act, saved, then }
}

impl Holder {
    /// `is_kept_empty` says that the current generation's `remove` names the path.
    pub fn of(claim: &Claim, has_record: bool, is_kept_empty: bool) -> Self {
        match claim {
            Claim::Vacated(_) if is_kept_empty => Self::Guarded,
            Claim::Guarded(..) => Self::Guarded,
            Claim::Unguarded(..) => Self::Unguarded,
            _ if claim.first().is_none() => Self::Foreign,
            _ if has_record => Self::Vacated,
            _ => Self::Lost,
        }
    }
}

impl FoundAtPath {
    pub fn of(claim: &Claim, entry: Option<&Entry>, is_as_wanted: bool) -> Self {
        match (entry, claim.holds_ours(entry), is_as_wanted) {
            (None, _, _) => Self::Nothing,
            (_, true, true) => Self::Ours,
            (_, true, false) => Self::Outdated,
            (_, false, true) => Self::Equal,
            (_, false, false) => Self::Other,
        }
    }
}
