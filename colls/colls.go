// Package colls names the collectives, their element types and operators, and
// the algorithms and the rules that choose among them. Programs make calls
// through package client.
package colls

import "github.com/rankmesh/rankmesh/internal/colls"

// A Kind is a collective. Its String method gives MPI's name for it.
type Kind = colls.Kind

// The collectives.
const (
	Barrier           = colls.Barrier
	Bcast             = colls.Bcast
	Reduce            = colls.Reduce
	Allreduce         = colls.Allreduce
	ReduceScatter     = colls.ReduceScatter
	Scan              = colls.Scan
	Exscan            = colls.Exscan
	Gather            = colls.Gather
	Gatherv           = colls.Gatherv
	Scatter           = colls.Scatter
	Scatterv          = colls.Scatterv
	Allgather         = colls.Allgather
	Allgatherv        = colls.Allgatherv
	Alltoall          = colls.Alltoall
	Alltoallv         = colls.Alltoallv
	NeighborAllgather = colls.NeighborAllgather
	NeighborAlltoall  = colls.NeighborAlltoall
	NeighborAlltoallv = colls.NeighborAlltoallv
)

// ParseKind returns the collective that has the given name.
func ParseKind(name string) (Kind, error) { return colls.ParseKind(name) }

// An Algorithm describes one way to carry out a collective.
type Algorithm = colls.Algorithm

// Algorithms lists the algorithms of all collectives.
func Algorithms() []Algorithm { return colls.Algorithms() }

// A Rule is one line of a rules file; docs/algorithms.md describes them.
type Rule = colls.Rule

// Rules choose an algorithm for each call.
type Rules = colls.Rules

// NewRules checks rules and returns them as a table.
func NewRules(rules []Rule) (*Rules, error) { return colls.NewRules(rules) }

// ParseRules reads a rules file.
func ParseRules(text []byte) (*Rules, error) { return colls.ParseRules(text) }

// An Op is a reduction operator, the same type as client.Op.
type Op = colls.Op

// The built-in operators, as in package client.
var (
	Sum    = colls.Sum
	Prod   = colls.Prod
	Min    = colls.Min
	Max    = colls.Max
	Avg    = colls.Avg
	BitAnd = colls.BitAnd
	BitOr  = colls.BitOr
	BitXor = colls.BitXor

	LogicalAnd = colls.LogicalAnd
	LogicalOr  = colls.LogicalOr
	LogicalXor = colls.LogicalXor
)

// ParseOp returns the built-in operator that has the given name.
func ParseOp(name string) (Op, error) { return colls.ParseOp(name) }

// Float16 is an IEEE 754 half float, the same type as client.Float16.
type Float16 = colls.Float16

// BFloat16 is the upper half of a float32, the same type as client.BFloat16.
type BFloat16 = colls.BFloat16

// Half is either kind of half float.
type Half = colls.Half
