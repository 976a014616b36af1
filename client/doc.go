// Package client is the rankmesh SDK: MPI's collectives for Go programs.
//
// Every process of a job calls [Join] and becomes a rank. This program adds up
// one number from each:
//
//	func main() {
//		ctx := context.Background()
//		world, err := client.Join(ctx, client.Config{})
//		if err != nil {
//			log.Fatal(err)
//		}
//		defer func() { world.Close() }() // Reform may replace world
//
//		x := []int{world.Rank()}
//		if err := client.Allreduce(ctx, world, x, x, client.Sum); err != nil {
//			log.Fatal(err)
//		}
//		fmt.Println("the ranks add up to", x[0])
//	}
//
// Started by itself it is a world of one. "rankmesh run -n 4 -- PROGRAM" starts
// four ranks, and package meshtest runs any number inside one test.
//
// # Elements
//
// Buffers are plain slices, and their lengths are the counts. The element type
// may be any type without pointers, structs included. Results follow MPI 4.1.
//
// # Order and blocking
//
// All ranks of a communicator start its collectives in the same order, and the
// calls run in that order. Different communicators may be used concurrently.
//
// A blocking call returns when this rank's part is done, which only for
// [Barrier] says anything about the other ranks. It waits for a slow rank for
// as long as its context allows. Each collective has a nonblocking twin, such
// as [IAllreduce], which returns a [Request] at once and makes progress whether
// or not anyone waits for it.
//
// # Buffers
//
// A call owns its buffers until it returns or its Request completes. They are
// then the caller's again, whatever the outcome. A call never writes send
// unless it is also recv. After an error the contents of recv are undefined.
//
// # Errors
//
// A bad argument is refused with [ErrInvalidArgument] before anything is sent,
// and the communicator stays usable. Any later failure ends the epoch for all
// ranks and communicators:
//
//   - [ErrMismatch]: ranks made different calls.
//   - [ErrPeerLost]: a rank died, froze or was cut off.
//   - [ErrAborted]: another rank gave up, for instance as its context ended.
//     That rank gets its context's error.
//   - [ErrEvicted]: the others carried on without this rank.
//
// [Comm.Reform] then opens the next epoch with the ranks that are left. Package
// elastic does so for a training loop. An [Error] holds the details.
//
// A collective on a communicator that is closed, or whose epoch Reform has
// ended, gives [ErrClosed] and affects no other rank.
package client
