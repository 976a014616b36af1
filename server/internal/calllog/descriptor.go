package calllog

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

// maxText keeps a descriptor within a chunk's header.
const maxText = 300

// A Descriptor holds what all ranks must agree on in a call.
type Descriptor struct {
	Collective, Type, Op string
	Root, Count          int64
	CountsHash           uint64
	Label, Algorithm     string
}

// Append appends d as a rankmesh.v1.CallDescriptor. Ranks compare these bytes,
// so it is encoded by hand: the protobuf library promises no stable encoding.
func (d *Descriptor) Append(b []byte) []byte {
	b = appendText(b, 1, d.Collective)
	b = appendText(b, 2, d.Type)
	b = appendText(b, 3, d.Op)
	b = binary.AppendUvarint(append(b, tag(4, protowire.VarintType)), uint64(d.Root))
	b = binary.AppendUvarint(append(b, tag(5, protowire.VarintType)), uint64(d.Count))
	if d.CountsHash != 0 {
		b = protowire.AppendFixed64(append(b, tag(6, protowire.Fixed64Type)), d.CountsHash)
	}
	b = appendText(b, 7, d.Label)
	return appendText(b, 8, d.Algorithm)
}

// tag returns the one byte that begins a field numbered below 16. Unlike protowire's
// appending of varints, it and binary's are inlined.
func tag(field protowire.Number, kind protowire.Type) byte {
	return byte(protowire.EncodeTag(field, kind))
}

func appendText(b []byte, field protowire.Number, s string) []byte {
	if s == "" {
		return b
	}
	if len(s) > maxText {
		s = fmt.Sprintf("%s…%x", strings.ToValidUTF8(s[:maxText], ""), xxhash.Sum64String(s))
	}
	return append(binary.AppendUvarint(append(b, tag(field, protowire.BytesType)), uint64(len(s))), s...)
}

// Decode reads what Append wrote. Malformed bytes give the collective
// "(unreadable)".
func Decode(b []byte) Descriptor {
	var m pb.CallDescriptor
	if proto.Unmarshal(b, &m) != nil {
		return Descriptor{Collective: "(unreadable)"}
	}
	return Descriptor{
		Collective: m.GetCollective(), Type: m.GetType(), Op: m.GetOp(), Root: m.GetRoot(), Count: m.GetCount(),
		CountsHash: m.GetCountsHash(), Label: m.GetLabel(), Algorithm: m.GetAlgorithm(),
	}
}

// Title names call number seq, as in `allreduce #12 "grads"`.
func (d *Descriptor) Title(seq uint64) string {
	title := d.Collective
	if seq > 0 {
		title += " #" + strconv.FormatUint(seq, 10)
	}
	if d.Label != "" {
		title += " " + strconv.Quote(d.Label)
	}
	return title
}

// Contrast lists the fields in which two descriptors differ, with each one's values.
func Contrast(a, b Descriptor) (ofA, ofB string) {
	var left, right []string
	for _, f := range [][3]string{
		{"collective", strconv.Quote(a.Collective), strconv.Quote(b.Collective)},
		{"type", strconv.Quote(a.Type), strconv.Quote(b.Type)},
		{"operator", strconv.Quote(a.Op), strconv.Quote(b.Op)},
		{"root", strconv.FormatInt(a.Root, 10), strconv.FormatInt(b.Root, 10)},
		{"count", strconv.FormatInt(a.Count, 10), strconv.FormatInt(b.Count, 10)},
		{"counts that hash to", strconv.FormatUint(a.CountsHash, 16), strconv.FormatUint(b.CountsHash, 16)},
		{"label", strconv.Quote(a.Label), strconv.Quote(b.Label)},
		{"algorithm", strconv.Quote(a.Algorithm), strconv.Quote(b.Algorithm)},
	} {
		// Different collectives have different fields anyway, but a label says which call it is.
		if f[1] != f[2] && (a.Collective == b.Collective || f[0] == "collective" || f[0] == "label") {
			left, right = append(left, f[0]+" "+f[1]), append(right, f[0]+" "+f[2])
		}
	}
	if left == nil {
		return "one descriptor", "another"
	}
	return strings.Join(left, ", "), strings.Join(right, ", ")
}
