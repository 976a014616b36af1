//go:build !race

package wire

import "testing"

// Every call under TLS ends in such a write.
func TestAWriteToTheSocketDoesNotAllocate(t *testing.T) {
	conn, _ := tcpPair(t)
	record := make([]byte, 8)
	allocations := testing.AllocsPerRun(100, func() {
		if n, err := conn.socket.Write(record); n != len(record) || err != nil {
			t.Fatalf("wrote %d bytes of %d: %v", n, len(record), err)
		}
	})
	if allocations != 0 {
		t.Errorf("a write makes %v allocations", allocations)
	}
}
