// Starts the page.

import { startChat } from "./chat.js";
import { startComposer } from "./composer.js";
import { startKey } from "./key.js";
import { watchServer } from "./server.js";
import { startSettings } from "./settings.js";

startKey();
startSettings();
startChat(startComposer());
watchServer();
