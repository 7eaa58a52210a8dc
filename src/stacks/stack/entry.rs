//! One frame of a stack, and what ties it to the one beneath.

use crate::code::Place;
use crate::stacks::edge::{Edge, Marker};
use crate::stacks::tree::{Node, Tree};

/// What ties a frame to the one beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    Call {
        returns_to: Place,
    },
    /// A system call or an interrupt.
    System {
        returns_to: Place,
    },
    /// A jump from the function beneath, so one return leaves both.
    Tail,
    /// That of a [`Marker::Signal`]. `returning` is set once the handler has returned into the code that calls
    /// `sigreturn`.
    Signal {
        interrupted: Option<Place>,
        returning: bool,
    },
    /// The function runs on top of one of the suspended stacks, and its return will say which.
    Suspended,
    /// No call is known: it is the first frame, or the first above a marker.
    Unseen,
}

/// A function or a marker on a stack, wherever that stack hangs in the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackEntry {
    pub edge: Edge,
    pub link: Link,
}

impl StackEntry {
    pub const UNKNOWN: StackEntry = StackEntry { edge: Edge::marker(Marker::Uncertain), link: Link::Unseen };

    /// The same function, tied to the frame beneath in another way.
    pub fn linked_by(self, link: Link) -> StackEntry {
        StackEntry { edge: self.edge.with_tail(link == Link::Tail), link }
    }

    pub fn node_under(self, caller: Node, tree: &mut Tree) -> Node {
        let parent = match self.link {
            Link::Call { returns_to } | Link::System { returns_to }
                if tree.function(caller) == Some(returns_to.function) =>
            {
                tree.call_site(caller, returns_to.offset)
            }
            _ => caller,
        };
        tree.child(parent, self.edge)
    }
}

pub(super) fn in_kernel(place: Place) -> bool {
    place.function.space().is_kernel()
}
