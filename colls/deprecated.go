package colls

import "github.com/rankmesh/rankmesh/internal/colls"

// Call is the arguments of a collective.
//
// Deprecated: package client does this for every call.
type Call = colls.Call

// Layout places one block per peer in a buffer.
//
// Deprecated: use client.Layout.
type Layout = colls.Layout

// Place is a rank's position in a communicator.
//
// Deprecated: package client does this for every call.
type Place = colls.Place

// Planner checks calls and chooses their plans.
//
// Deprecated: package client does this for every call.
type Planner = colls.Planner

// Topology is a rank's view of a grid or graph.
//
// Deprecated: use client.Comm.Cart and client.Comm.Graph.
type Topology = colls.Topology

// Type describes an element type.
//
// Deprecated: package client does this for every call.
type Type = colls.Type

// NewPlanner returns the planner for a place.
//
// Deprecated: package client does this for every call.
func NewPlanner(p Place, rules *Rules, chunkBytes int) *Planner {
	return colls.NewPlanner(p, rules, chunkBytes)
}

// NewCart returns a rank's view of a grid.
//
// Deprecated: use client.Comm.Cart.
func NewCart(rank, size int, dims []int, periods []bool) (*Topology, error) {
	return colls.NewCart(rank, size, dims, periods)
}

// NewGraph returns a rank's view of a graph.
//
// Deprecated: use client.Comm.Graph.
func NewGraph(rank, size int, sources, destinations []int) (*Topology, error) {
	return colls.NewGraph(rank, size, sources, destinations)
}

// DimsCreate chooses the shape of a grid.
//
// Deprecated: use client.DimsCreate.
func DimsCreate(nodes int, dims []int) ([]int, error) { return colls.DimsCreate(nodes, dims) }

// TypeOf describes T.
//
// Deprecated: package client does this for every call.
func TypeOf[T any]() (Type, error) { return colls.TypeOf[T]() }

// ParseType returns the built-in type that has the given name.
//
// Deprecated: package client does this for every call.
func ParseType(name string) (Type, error) { return colls.ParseType(name) }

// OpaqueType describes elements that can only be moved.
//
// Deprecated: package client does this for every call.
func OpaqueType(name string, size int) (Type, error) { return colls.OpaqueType(name, size) }

// NewOp makes an operator of a function.
//
// Deprecated: use client.NewOp.
func NewOp[T any](name string, commutative bool, f func(left, right, out []T)) Op {
	return colls.NewOp(name, commutative, f)
}

// NewFloat16 rounds f.
//
// Deprecated: use client.NewFloat16.
func NewFloat16(f float32) Float16 { return colls.NewFloat16(f) }

// NewBFloat16 rounds f.
//
// Deprecated: use client.NewBFloat16.
func NewBFloat16(f float32) BFloat16 { return colls.NewBFloat16(f) }

// Float16FromBits returns the value with the given encoding.
//
// Deprecated: use client.Float16FromBits.
func Float16FromBits(bits uint16) Float16 { return colls.Float16FromBits(bits) }

// BFloat16FromBits returns the value with the given encoding.
//
// Deprecated: use client.BFloat16FromBits.
func BFloat16FromBits(bits uint16) BFloat16 { return colls.BFloat16FromBits(bits) }

// ToHalves rounds src into dst.
//
// Deprecated: use client.ToHalves.
func ToHalves[H Half](dst []H, src []float32) int { return colls.ToHalves(dst, src) }

// FromHalves is the reverse of ToHalves.
//
// Deprecated: use client.FromHalves.
func FromHalves[H Half](dst []float32, src []H) int { return colls.FromHalves(dst, src) }

// AsHalves views encodings as half floats.
//
// Deprecated: use client.AsHalves.
func AsHalves[H Half, U ~uint16](bits []U) []H { return colls.AsHalves[H](bits) }

// HalfBits views half floats as their encodings.
//
// Deprecated: use client.HalfBits.
func HalfBits[H Half](halves []H) []uint16 { return colls.HalfBits(halves) }
