#ifndef FERRY_TOOLS_TRAINER_INTERRUPT_H_
#define FERRY_TOOLS_TRAINER_INTERRUPT_H_

namespace ferry::trainer {

// From now on SIGINT and SIGTERM are only noted. Another one, a second or more
// after the first, ends the program at once.
void CatchInterrupts();

// The signal that was noted, or 0.
int CaughtSignal();

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_INTERRUPT_H_
