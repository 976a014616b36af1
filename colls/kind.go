package colls

import "fmt"

// A Kind is one of the collectives.
type Kind uint8

// The collectives. Their numbers travel between ranks and never change.
const (
	Barrier Kind = iota + 1
	Bcast
	Reduce
	Allreduce
	ReduceScatter
	Scan
	Exscan
	Gather
	Gatherv
	Scatter
	Scatterv
	Allgather
	Allgatherv
	Alltoall
	Alltoallv
	NeighborAllgather
	NeighborAlltoall
	NeighborAlltoallv
)

var kindNames = [...]string{
	Barrier: "barrier", Bcast: "bcast", Reduce: "reduce", Allreduce: "allreduce",
	ReduceScatter: "reduce_scatter", Scan: "scan", Exscan: "exscan",
	Gather: "gather", Gatherv: "gatherv", Scatter: "scatter", Scatterv: "scatterv",
	Allgather: "allgather", Allgatherv: "allgatherv", Alltoall: "alltoall", Alltoallv: "alltoallv",
	NeighborAllgather: "neighbor_allgather", NeighborAlltoall: "neighbor_alltoall",
	NeighborAlltoallv: "neighbor_alltoallv",
}

// String returns MPI's name for the collective, such as "reduce_scatter".
func (k Kind) String() string {
	if k == 0 || int(k) >= len(kindNames) {
		return fmt.Sprintf("collective(%d)", uint8(k))
	}
	return kindNames[k]
}
