// nest(2) calls nest(1), which calls nest(0) 20,000 times from the same place and then sleeps for 3 s.
// Meanwhile, the runtime keeps sending its preemption signal.
package main

import (
	"runtime"
	"time"
)

var calls = [3]int{0, 20000, 1}

//go:noinline
func nest(depth int) {
	for i := 0; i < calls[depth]; i++ {
		nest(depth - 1)
	}
	if depth == 1 {
		time.Sleep(3 * time.Second)
	}
}

func main() {
	runtime.GOMAXPROCS(1)
	nest(2)
}
